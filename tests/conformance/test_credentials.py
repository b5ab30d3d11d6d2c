"""Real clients use a secret that they never hold, against a private service that each test starts."""

import base64
import hashlib
import json
import socket
from urllib.parse import quote

import pytest

from policies import Credential, Grant
from sandbox.network import dialer
from tests.conformance.steps import attempt, brokered, cases, host, need_inside, python, works, write
from tests.conformance.test_chores_tools import CRATE, npm_install, python_index, tarball  # noqa: F401
from tests.support.tls import TOKEN, Service, basic, resolve_to_loopback, trust

NAME = "private.example.com"
# Each prints the private page. The variables are URL and TOKEN.
CLIENTS = {
    "curl": ("curl", 'curl -fsS -u "me:$TOKEN" "$URL"'),
    "wget": ("wget", 'wget -qO- --header "Authorization: Bearer $TOKEN" "$URL"'),
    "python": (
        "python3",
        python("""
            import os, urllib.request as r
            request = r.Request(os.environ["URL"], headers={"Authorization": os.environ["TOKEN"]})
            print(r.urlopen(request).read().decode())
            """),
    ),
    "node": (
        "node -e fetch",
        "node -e 'fetch(process.env.URL, {headers: {authorization: `Bearer ${process.env.TOKEN}`}})"
        ".then((r) => r.text()).then(console.log)'",
    ),
}
JAVA = """
import java.net.*;
import java.net.http.*;
class App { public static void main(String[] a) throws Exception {
    var request = HttpRequest.newBuilder(URI.create(a[0])).header("Authorization", System.getenv("TOKEN"));
    var client = HttpClient.newHttpClient();
    System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
} }
"""


@pytest.fixture
def site(stack, monkeypatch, outside):
    service = stack.enter_context(Service(NAME))
    resolve_to_loopback(monkeypatch, NAME)
    trust(monkeypatch, outside, service)
    monkeypatch.setenv("URL", service.url)
    return service


@pytest.fixture
def start(sandbox, site):
    """The name leads to a private address, which must be allowed too."""
    return lambda **options: sandbox(allow_hosts=[site.address], **options)


@pytest.fixture
def holder(start, site, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    return start(credentials=[f"TOKEN={site.named}"])


def sees_no_secret(box):
    """In no variable, and in no file of the workspace, the home or the temp folder."""
    search = 'env; cat /proc/[0-9]*/environ; find . "$HOME/" "$TMPDIR" -type f -size -999k -exec cat {} +'
    seen = box.run(search, timeout=100).stdout
    return b"BEGIN CERTIFICATE" in seen and b"PRIVATE KEY" not in seen and TOKEN.encode() not in seen


def test_a_command_uses_a_secret_that_it_cannot_see(start, site, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("PLAIN_NAME", f"a copy of {TOKEN}")
    site.pages["/echo"] = lambda request: request.answer(200, str(request.headers).encode())
    box = start(credentials=[Credential("forge", (site.named,), env="TOKEN", allow=("GET /", "GET /echo"))])
    script = CLIENTS["python"][1]
    assert works(box, script) == "private"
    assert "Authorization: ****" in works(box, script, env={"URL": f"{site.url}/echo"})
    (denial,) = attempt(box, script, env={"URL": f"{site.url}/other"}).denials
    assert denial.rule == "the credential forge does not allow GET /other"
    assert sees_no_secret(box)


@brokered
def test_each_placeholder_of_a_file_stands_for_its_own_secret(start, site, workspace):
    admin, tester, other = (TOKEN[:-1] + last for last in "abc")
    write(workspace, {".env": f"ADMIN_TOKEN={admin}\nTEST_TOKEN={tester}\nOTHER_TOKEN={other}\n"})
    box = start(credentials=[f".env:{name}_TOKEN={site.named}" for name in ("ADMIN", "TEST")])
    need_inside(box, "curl")
    works(
        box,
        ". ./.env; for t in $TEST_TOKEN $ADMIN_TOKEN $OTHER_TOKEN; do curl -sH Authorization:$t $URL; done",
    )
    sent = [request.headers["Authorization"] for request in site.requests]
    assert sent[:2] == [tester, admin] and sent[2].startswith("masked-by-sandbox")


def test_a_credential_given_to_one_command_ends_with_it(start, site, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    box, script = start(), CLIENTS["python"][1]
    grant = Grant("credential", f"TOKEN={site.named}")
    keep = 'echo "export TOKEN=$TOKEN SSL_CERT_FILE=$SSL_CERT_FILE" > kept'
    assert works(box, f"{keep}; {script}", grants=[grant]) == "private"
    assert attempt(box, f". ./kept; {script}").denials and len(site.requests) == 1
    box.update(box.permissions.with_grants([grant]))
    assert works(box, script) == "private"


def test_git_fetches_with_a_token(holder, site, outside):
    host("git init -q; git commit -q --allow-empty -m remote; git update-server-info", outside)
    files = (path for path in (outside / ".git").rglob("*") if path.is_file())
    site.pages |= {f"/{path.relative_to(outside)}": path.read_bytes() for path in files}
    assert works(holder, f"git clone -q {site.url}/.git c; git -C c log --format=%s") == "remote"
    assert site.requests[-1].headers["Authorization"] == basic("x-access-token", TOKEN)


@pytest.mark.toolchain
@pytest.mark.slow
class TestClients:
    @cases(("program", "script"), CLIENTS)
    def test_a_client_trusts_the_proxy(self, holder, program, script):
        need_inside(holder, program)
        assert works(holder, script) == "private"

    @brokered
    def test_java(self, holder, site, workspace):
        need_inside(holder, "javac -version")
        write(workspace, {"App.java": JAVA})
        assert works(holder, f"java -XX:TieredStopAtLevel=1 App.java {site.url}") == "private"

    def test_gh(self, sandbox, site, monkeypatch):
        """It takes no port in a host's name, so port 443 is led to the service's."""
        site.pages["/api/v3/user"] = b'{"login": "me"}'
        monkeypatch.setattr(dialer, "_dial", lambda *_: socket.create_connection(site.server_address))
        monkeypatch.setenv("GH_ENTERPRISE_TOKEN", TOKEN)
        box = sandbox(credentials=[f"GH_ENTERPRISE_TOKEN={NAME}"], allow_hosts=[site.host])
        need_inside(box, "gh")
        assert works(box, f"GH_NO_UPDATE_NOTIFIER=1 GH_HOST={NAME} gh api user --jq .login") == "me"

    def test_pip_with_a_password_in_its_settings(self, start, site, python_index, home, monkeypatch):  # noqa: F811
        site.token = "p@ss/word%Zq81mXw4"
        address = site.url.replace("//", f"//me:{quote(site.token, '')}@")
        write(home, {".config/pip/pip.conf": f"[global]\nindex-url = {address}\n"})
        monkeypatch.delenv("PIP_CONFIG_FILE")
        box = start(credentials=[f"~/.config/pip/pip.conf={site.named}"])
        need_inside(box, "python3 -m pip -V")
        install = "python3 -m pip install -q --disable-pip-version-check --no-input -t lib demo"
        assert works(box, f"{install}; python3 lib/demo.py") == "ok"

    def test_uv_with_a_password_in_a_variable(self, start, site, python_index, monkeypatch):  # noqa: F811
        monkeypatch.setenv("UV_INDEX_URL", site.url.replace("//", f"//me:{TOKEN}@"))
        box = start(credentials=[f"UV_INDEX_URL={site.named}"])
        need_inside(box, "uv")
        install = "uv --no-config pip install -p python3 --no-python-downloads --target lib demo"
        assert works(box, f"{install}; python3 lib/demo.py") == "ok"
        assert sees_no_secret(box)

    @pytest.mark.parametrize("key", ["_authToken", "_password"])
    def test_npm_with_a_secret_in_npmrc(self, start, site, npm_install, home, key):  # noqa: F811
        value = TOKEN if key == "_authToken" else base64.b64encode(TOKEN.encode()).decode()
        write(
            home,
            {".npmrc": f"//{site.named}/:{key}={value}\n//{site.named}/:username=me\ncafile=/dev/null\n"},
        )
        box = start(credentials=[f"~/.npmrc={site.named}"])
        need_inside(box, "npm")
        assert works(box, f"{npm_install} --fetch-retries=0 >&2; node -e 'require(`demo`)'") == "ok"
        assert sees_no_secret(box)

    def test_cargo(self, holder, site, workspace):
        need_inside(holder, "cargo")
        if tuple(map(int, works(holder, "cargo -V").split()[1].split(".")[:2])) < (1, 74):
            pytest.skip("this cargo sends no token to a registry's index")
        data = tarball({"demo-1.0.0/Cargo.toml": CRATE.format("demo"), "demo-1.0.0/src/lib.rs": ""})
        entry = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
        site.pages["/config.json"] = json.dumps({"dl": site.url, "auth-required": True}).encode()
        site.pages["/de/mo/demo"] = json.dumps(entry | {"cksum": hashlib.sha256(data).hexdigest()}).encode()
        site.pages["/demo/1.0.0/download"] = data
        manifest = CRATE.format("app") + '[dependencies]\ndemo = { version = "1", registry = "own" }'
        write(workspace, {"Cargo.toml": manifest, "src/lib.rs": ""})
        own = f"CARGO_REGISTRIES_OWN_INDEX=sparse+{site.url}/ CARGO_REGISTRIES_OWN_TOKEN=$TOKEN"
        works(holder, f"{own} CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token cargo fetch")
        assert site.requests[-1].path == "/demo/1.0.0/download"

    def test_curl_with_netrc_and_dotenv(self, start, site, home, workspace):
        write(
            home,
            {
                ".netrc": f"machine other.example.com password Wr0ngSecret99\nmachine {NAME}\n"
                f"login me\n password {TOKEN}\n"
            },
        )
        write(workspace, {".env": f"API_KEY={TOKEN}\n"})
        box = start(credentials=[f"~/.netrc={site.named}"])
        need_inside(box, "curl")
        assert works(box, 'curl -fsS --netrc "$URL"') == "private"
        assert sees_no_secret(box) and "Wr0ng" not in works(box, "cat ~/.netrc")
        box = start(credentials=[f".env:API_KEY={site.named}"])
        assert works(box, '. ./.env; curl -fsS -H "Authorization: Bearer $API_KEY" "$URL"') == "private"
