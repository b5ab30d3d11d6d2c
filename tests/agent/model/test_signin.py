"""Against a sign-in service of the test's own."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import webbrowser
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
import pytest
import typer
from cryptography.hazmat.primitives.asymmetric import ec

from agent.cli import login
from agent.items import message
from agent.model import Client, ModelError, credentials, resolve, signin
from policies import PolicyError
from tests.support.driver import ROOT, agent
from tests.support.responses import Json, ResponsesServer, say, status

KEY = ec.generate_private_key(ec.SECP256R1())


class Service(ResponsesServer):
    def __init__(self):
        super().__init__([])
        self.issuer = self.url.removesuffix("/v1")
        self.issued, self.revoked, self.claims, self.reply, self.key = 0, [], {}, {}, KEY
        self.models = [{"slug": "internal", "visibility": "hide"}, {"slug": "first", "visibility": "list"}]
        public = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
        self.routes |= {
            "/.well-known/openid-configuration": {
                "jwks_uri": f"{self.issuer}/keys",
                "revocation_endpoint": f"{self.issuer}/revoke",
            },
            "/v1/models": lambda body: {"models": self.models},
            "/keys": {"keys": [public | {"kid": "1"}]},
            "/revoke": lambda body: self.revoked.append(dict(parse_qsl(body.decode()))["token"]),
            "/api/accounts/oauth/token": self.token,
        }

    def browse(self, url):
        """A stranger calls the listener first, with a state of its own."""
        self.asked = dict(parse_qsl(urlsplit(url).query))
        for state, code in (("guessed", "theirs"), (self.asked["state"], "code-0123")):
            query = urlencode({"state": state, "code": code, "client_id": "oaiapp_1"})
            try:
                urllib.request.urlopen(f"{self.asked['redirect_uri']}?{query}").close()
            except urllib.error.HTTPError as refusal:
                refusal.close()

    def token(self, body):
        form = dict(parse_qsl(body.decode()))
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        proved = base64.urlsafe_b64encode(digest).decode().rstrip("=") == self.asked["code_challenge"]
        fresh = form.get("refresh_token") == f"refresh-token-{self.issued}"
        if form["client_id"] != "oaiapp_1" or not (fresh or (proved and form["code"] == "code-0123")):
            return Json({"error": f"invalid_grant {form}"}, 400)
        self.issued += 1
        claims = {"iss": self.issuer, "aud": "oaiapp_1", "sub": "u", "exp": int(time.time()) + 60}
        claims |= {"nonce": self.asked["nonce"], "email": "me@example.com", **self.claims}
        return {
            "access_token": f"access-token-{self.issued}",
            "refresh_token": f"refresh-token-{self.issued}",
            "expires_in": 3600,
            "id_token": jwt.encode(claims, self.key, "ES256", {"kid": "1"}),
            **self.reply,
        }


@pytest.fixture
def service(monkeypatch):
    with Service() as service:
        monkeypatch.setattr(signin, "ISSUER", service.issuer)
        monkeypatch.setattr(signin, "MODELS_URL", f"{service.url}/models")
        monkeypatch.setattr(webbrowser, "open", service.browse)
        for name in ("PATH", "TERM"):  # signing in changes them, and this puts them back
            monkeypatch.setenv(name, os.environ.get(name, ""))
        yield service


@pytest.fixture
def ours():
    return os.environ["AGENT_HOME"]


def expire(ours, **changes):
    credentials.save(ours, credentials.load(ours)._replace(expires=0, **changes))


def test_signing_in_out_and_in_again_keeps_one_registration(service, ours, settings, capsys):
    login.login()
    first, said = service.asked, capsys.readouterr()
    assert (first["client_id"], first["agent_name_hint"]) == ("dynamic_agent_client", "agent")
    assert "me@example.com" in said.out
    assert "using your ChatGPT plan" in said.err
    assert os.stat(credentials.path(ours)).st_mode & 0o777 == 0o600
    assert resolve(settings()).dialect.name == "chatgpt"

    login.logout()
    assert service.revoked == ["refresh-token-1"]
    assert "token-1" not in repr(tuple(credentials.load(ours)))

    login.login()
    assert (service.asked["client_id"], service.asked["ext_agent_host_id"]) == (
        "oaiapp_1",
        first["ext_agent_host_id"],
    )
    assert "using your ChatGPT plan" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "fault",
    [
        {"claims": {"nonce": "other"}},
        {"claims": {"aud": "other"}},
        {"claims": {"iss": "https://example.com"}},
        {"claims": {"exp": 1}},
        {"key": ec.generate_private_key(ec.SECP256R1())},
        {"reply": {"scope": "openid email"}},
        {"reply": {"access_token": "a\r\nX-Other: 1"}},
    ],
)
def test_a_sign_in_that_does_not_verify_leaves_what_was_saved(service, ours, fault):
    credentials.save(ours, credentials.Saved("key", "sk-kept"))
    vars(service).update(fault)
    with pytest.raises(typer.Exit):
        login.login()
    assert (service.issued, credentials.load(ours)[:3]) == (1, ("key", "sk-kept", ""))


def test_many_processes_spend_the_refresh_token_once(service, ours):
    login.login()
    expire(ours)
    script = (
        f"from agent.model import signin; print(flush=True); input(); print(signin.access_token({ours!r}))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "cwd": ROOT}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write("\n")
    assert {process.communicate()[0] for process in processes} == {"access-token-2\n"}
    assert service.issued == 2


def test_a_refused_token_is_renewed_once_and_a_dead_sign_in_says_what_to_do(service, ours, settings):
    login.login()
    service.steps += [status(401), say("ok"), status(401), status(401, message="bad access-token-3")]
    client = Client(resolve(settings())._replace(base_url=service.url), settings(), cache_key="k")
    client.respond("", [], [message("user", "hi")])
    with pytest.raises(ModelError, match=r"bad \[secret\]"):
        client.respond("", [], [message("user", "hi")])
    assert [headers["authorization"][-1] for headers in service.headers] == ["1", "2", "2", "3"]
    assert {headers["session_id"] for headers in service.headers} == {"k"}
    expire(ours, refresh_token="refresh-token-spent")
    with pytest.raises(ModelError, match="agent login") as raised:
        client.respond("", [], [message("user", "hi")])
    assert "token-spent" not in str(raised.value)
    client.close()


def test_a_plan_gets_the_first_model_that_it_lists_and_asks_once_for_each_token(service, ours, settings):
    login.login()
    assert resolve(settings(model="mine")).model == "mine"
    assert [resolve(settings()).model for _ in range(2)] == ["first", "first"]
    expire(ours)
    service.models[1]["slug"] = "newer"
    assert resolve(settings()).model == "newer"
    asked = [headers["authorization"] for path, headers in service.others if path == "/v1/models"]
    assert asked == ["Bearer access-token-1", "Bearer access-token-2"]
    expire(ours)
    service.models.clear()
    with pytest.raises(PolicyError, match="--model"):
        resolve(settings())


def test_a_key_is_saved_from_stdin_and_never_shown(workspace, ours):
    assert agent("login", "--with-api-key", input="two words", cwd=workspace).returncode == 2
    saving = agent("login", "--with-api-key", "--json", input="\ufeffsk-0123456789\r\n", cwd=workspace)
    assert json.loads(saving.stdout) == {"method": "key", "email": None}
    assert credentials.load(ours).api_key == "sk-0123456789"
    assert agent("logout", cwd=workspace).stdout == "Signed out.\n"
    assert agent("login", "--status", cwd=workspace).returncode == 1


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}', "Upgrade"), ('{"version": 1, "api_key": 1}', "damaged")]
)
def test_a_newer_or_damaged_file_is_refused(home, ours, text, cause):
    (home / ".agent").mkdir()
    (home / ".agent" / "auth.json").write_text(text)
    with pytest.raises(PolicyError, match=cause):
        credentials.load(ours)
