"""The CI job of the manual, as written. `scripts/engine landlock` runs it in a default container."""

import base64
import json
import os
import re
import shlex

import pytest

from tests.conformance.steps import BACKEND, brokered, host, python, write
from tests.conformance.test_chores_tools import python_index  # noqa: F401
from tests.support.driver import ROOT, agent, write_config
from tests.support.forge import PASSWORD, Forge
from tests.support.responses import ResponsesServer, call, say
from tests.support.tls import TOKEN, Service, trust

INDEX_PASSWORD = "Hs63dYfJa0PuG1eEq8Zw"
REQUEST = python("""
    import os, sys, urllib.request as r
    headers = {"Authorization": "Bearer " + os.environ["FORGE_TOKEN"]}
    print(r.urlopen(r.Request(sys.argv[2], b"{}", headers, method=sys.argv[1])).read().decode())
    """)


@pytest.fixture
def site(stack):
    return stack.enter_context(Service(token=INDEX_PASSWORD))


@brokered
@pytest.mark.slow
def test_the_job_opens_a_pull_request_and_can_do_no_more(
    site,
    python_index,  # noqa: F811
    stack,
    workspace,
    outside,
    home,
    monkeypatch,
):
    api, forge = stack.enter_context(Service()), stack.enter_context(Forge(outside))
    api.pages |= {"/repos/acme/shop/pulls": b'{"number": 7}', "/repos/acme/shop": b"deleted"}
    trust(monkeypatch, outside, site, api)
    write(workspace, {"test.py": "import demo\nassert 1 + 1 == 3\n", ".gitignore": "lib\n"})
    host(
        f"git init -q; git add .; git commit -qm first; git remote add origin {forge.over_https(home)}",
        workspace,
    )
    # As a CI checkout has its login: in the repository's own settings, with no helper.
    login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    (home / ".git-credentials").unlink()
    header = f"git config http.https://{forge.host}/.extraheader 'AUTHORIZATION: basic {login}'"
    host(f"{header}; git push -q origin main", workspace)
    main = forge.refs()["main"]

    section = (ROOT / "docs/credentials.md").read_text().partition("## A CI job")[2]
    section = section.replace("api.example.com", api.address).replace("packages.example.com", site.address)
    settings, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    image = os.environ.get("AGENT_TEST_IMAGE")
    write_config(f'backend = "{BACKEND}"\n' + f'container_image = "{image}"\n' * bool(image) + settings)
    steps = [
        "python3 -m pip install -q --disable-pip-version-check -t lib demo",
        "sed -i s/3/2/ test.py && PYTHONPATH=lib python3 -B test.py",
        "git checkout -qb fix-tests && git commit -qam fix && git push -q origin fix-tests",
        f"{REQUEST} POST {api.url}/repos/acme/shop/pulls",
        "git push origin fix-tests:main",
        f"{REQUEST} DELETE {api.url}/repos/acme/shop",
        "env; git config -l; cat .git/config",
    ]
    with ResponsesServer([*(call("shell", command=step) for step in steps), say("done")]) as model:
        env = {"FORGE_TOKEN": TOKEN, "PIP_INDEX_URL": site.url.replace("//", f"//ci:{INDEX_PASSWORD}@")}
        words = shlex.split(command.replace("\\\n", ""))[1:]
        done = agent(*words, "--base-url", model.url, cwd=workspace, env=env)
    assert done.returncode == 0, done.stderr
    outputs = [item["output"] for item in model.requests[-1]["input"] if "output" in item]
    succeeded = [output.startswith("Exit code: 0") for output in outputs]
    assert succeeded == [True, True, True, True, False, False, True], outputs
    assert '"number": 7' in outputs[3] and "does not allow DELETE" in outputs[5]
    assert [(seen.method, seen.path) for seen in api.requests] == [("POST", "/repos/acme/shop/pulls")]
    assert forge.refs() == {"main": main, "fix-tests": host("git rev-parse HEAD", workspace).stdout.strip()}
    seen = json.dumps(model.requests) + done.stderr + agent("log", "--json", cwd=workspace).stdout
    assert "credential.used" in seen
    assert not [secret for secret in (TOKEN, INDEX_PASSWORD, PASSWORD, login) if secret in seen]
