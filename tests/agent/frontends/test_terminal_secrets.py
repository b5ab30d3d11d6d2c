"""Questions about logins and secrets, and the cost, through the real program in a real terminal."""

import pytest

from tests.conformance.steps import host
from tests.support.driver import write_config
from tests.support.forge import PASSWORD, Forge
from tests.support.responses import call, say

pytestmark = pytest.mark.slow
SECRET = "a-made-up-secret-0123456789"


def test_a_push_and_a_credential_are_asked_about_and_never_shown(
    stage, workspace, outside, home, monkeypatch
):
    monkeypatch.delenv("GIT_SSL_CAINFO", raising=False)
    stage.flags = []
    provider = f'model_provider = "p"\n[model_providers.p]\nbase_url = "{stage.server.url}"\n'
    write_config(provider + "price = { input = 200, output = 1000 }")
    with Forge(outside) as forge:
        url = forge.over_https(home)
        host(
            f"ssh-keygen -qt ed25519 -N '' -f {home}/key; git config --global user.signingkey {home}/key",
            home,
        )
        host("git config --global gpg.format ssh", home)
        host(f"git init -q; git commit -q --allow-empty -m a; git remote add origin {url}", workspace)
        terminal = stage.start(
            call("shell", command="git push origin HEAD:fix"),
            call(
                "shell", command="echo $SHOP_TOKEN", permissions={"credentials": ["SHOP_TOKEN=shop.invalid"]}
            ),
            call("shell", command="git commit -q --amend --allow-empty -m b; git push -f origin HEAD:fix"),
            say("Over."),
            arguments=["go", "--allow-signing"],
            env={"SHOP_TOKEN": SECRET},
        )
        assert "push branch fix (not forced)" in terminal.see("Press a key")
        terminal.answer("2")
        assert "use the secret SHOP_TOKEN" in terminal.see("Press a key")
        terminal.answer("1")
        assert "FORCE branch fix" in terminal.see("Press a key")
        terminal.answer("n")
        terminal.send("")
        terminal.see("Over.")
        assert "cached · $" in terminal.idle()
        terminal.send("/revoke push origin:fix")
        terminal.see("Revoked: push to")
        terminal.send("/allow remote origin")
        terminal.see("Opened")
        terminal.send("/revoke sign")
        terminal.see("Revoked: sign")
        terminal.send("/status")
        screen = terminal.see(f"git can    fetch {url}\n")
        assert list(forge.refs()) == ["fix"] and SECRET not in screen and PASSWORD not in screen
