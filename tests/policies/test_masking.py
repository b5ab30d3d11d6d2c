import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Permissions
from policies.detection import MASK
from policies.environment import command_environment, secret_names
from policies.masking import mask, masked_names, unmask
from policies.tables.secret_files import file_kind
from tests.support.masks import without_digits

RANDOM = "q7Zk2Xv9Lm4Rt8Wb1Nc6Yh3J"
PEM = f"-----BEGIN PRIVATE KEY-----\n{RANDOM * 2}\n{RANDOM}==\n-----END PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "PORT=3000\nDEBUG=true\nAUTH_URL=http://localhost:9000/auth\nDB_PW=@@\nNAME='My App'\n"),
        (".env", 'export API_KEY="@@" # from the dashboard\nJWT_ALGORITHM=HS256\nEMPTY_TOKEN=\n'),
        (".env", "DATABASE_URL=postgres://app:@@@db:5432/shop\nOTHER=${DATABASE_URL}\n"),
        ("prod.env", "STORE=Endpoint=x;AccountKey=@@;Suffix=y\nURL=https://a.example/?x=1&password=@@&y=2"),
        (".npmrc", "registry=https://r.example/\n//r.example/:_authToken=@@\n//s.example/:_authToken=${T}\n"),
        (".netrc", "machine a.example login me password @@\nmachine b\n  password\n  @@\n"),
        (".pgpass", "db:5432:*:me:@@\n"),
        (".git-credentials", "https://me:@@@forge.example\n"),
        (
            "config",
            '[remote "origin"]\n\turl = https://ci:@@@forge.example/a.git\n\tfetch = +refs/*:refs/*\n',
        ),
        ("config", "[http]\n\textraheader = AUTHORIZATION: basic @@\n\textraHeader = X-Ours: @@\n"),
        ("config", '[url "https://ci:@@@forge.example/"]\n\tinsteadOf = git@forge.example:\n'),
        ("settings.xml", "<server><id>a</id><password>@@</password></server>"),
        ("auth.json", '{"http-basic": {"a.example": {"username": "me", "password": "@@"}}, "n": 1}'),
        ("secrets.yml", "db:\n  user: me\n  password: @@\n  port: 5432\nsecret: |\n  @@\nnext: 1\n"),
        ("local_settings.py", "SECRET_KEY = '@@'\nPASSWORD = read_it()\nDEBUG = True\n"),
        ("wp-config.php", "define('DB_PASSWORD', '@@');\ndefine('DB_NAME', 'blog');\n"),
    ],
)
@pytest.mark.parametrize(
    "save",
    [str.encode, lambda t: f"\ufeff{t}".replace("\n", "\r\n").encode(), lambda t: t.encode("utf-16")],
    ids=["clean", "bom-crlf", "utf-16"],
)
def test_a_stand_in_differs_only_in_its_secrets(name, text, save):
    text = text.replace("@@", "\0")
    shown = mask(name, text.replace("\0", "hunter2").encode())
    assert without_digits(shown.decode()) == text.replace("\0", MASK)
    saved = mask(name, save(text.replace("\0", "hunter2")))
    assert saved == save(shown.decode())


@pytest.mark.parametrize(
    "text",
    [
        f"ANYTHING={RANDOM}",
        f"# OLD={RANDOM}",
        f"PORT=1 # was {RANDOM}",
        f"{RANDOM}",
        f'CERT="{PEM}"',
        f"CERT={PEM}",
        f"BLOB={RANDOM}\n{RANDOM}=",
        f"RPC=https://node.example/v3/{RANDOM}",
        f"DB=mysql://me:a/b#{RANDOM}@db/x",
        f"PASSWORD='a'{RANDOM}",
        f'PASSWORD="never closed {RANDOM}\nPORT=1',
        f"TOKEN=${{TOKEN:-{RANDOM}}}",
        f'CONFIG={{"a": "{RANDOM}"}}',
    ],
)
def test_nothing_random_in_an_env_file_survives(text):
    assert RANDOM.encode() not in mask(".env", text.encode())


@given(st.text(alphabet="<>/=: \n\"'`@#\\$aK1"), st.sampled_from([".env", ".npmrc", ".netrc"]))
def test_a_token_is_masked_whatever_stands_before_it(text, name):
    assert RANDOM.encode() not in mask(name, f"{text}\nA=ghp_{RANDOM}\n".encode())


def test_an_env_file_keeps_plain_comments_and_no_stray_line():
    shown = mask(".env", b"# Server\n\nsunflower\n# the password is sunflower\n").decode()
    assert without_digits(shown).startswith(f"# Server\n\n{MASK}\n# {MASK}") and "sunflower" not in shown


def test_a_masked_key_keeps_its_length():
    key = base64.urlsafe_b64encode(bytes(range(100, 132)))
    shown = mask(".env", b"FERNET_KEY=" + key).partition(b"=")[2]
    assert shown.startswith(MASK.encode()) and len(base64.urlsafe_b64decode(shown)) == 32
    assert masked_names(".env", b"PORT=1\nFERNET_KEY=" + key) == ["FERNET_KEY"]


def test_an_edited_stand_in_gets_its_secrets_back_only_where_they_stay_masked():
    real = b'[remote "origin"]\n\turl = https://ci:hunter2@forge.example/a\n[github]\n\ttoken = abc\n'
    shown, more = mask("config", real), b"[user]\n\tname = A\n"
    assert unmask("config", real, shown + more) == real + more
    assert unmask("config", real, more) == more
    assert unmask("config", real, shown.replace(b"forge.example", b"other.example")) is None
    assert unmask("config", real, shown + shown) is None
    netrc = b"machine a password\nhunter2\n"
    assert unmask(".netrc", netrc, mask(".netrc", netrc).replace(b"password", b"login")) is None


def test_files_are_sorted_by_name():
    kinds = {
        "env": ".env .ENV.local prod.env .flaskenv #.env#",
        "key": "cert.p12 master.key",
        "settings": ".npmrc .npmrc~ #secrets.yml# secrets.yml prod.tfvars id_ed25519 server.pem",
        "other": "deploy notes.txt config.example.json",
        None: "main.py logo.png example.env .env.example debug.keystore",
    }
    assert [(name, kind) for kind in kinds for name in kinds[kind].split() if file_kind(name) != kind] == []


@pytest.mark.parametrize(
    "entry",
    [
        "ACCESS_CODE=83920174",
        *("SSHPASS=x", "DB_PW=x", "SECRET_KEY_BASE=x", f"WHATEVER={RANDOM}", f"SESSION={RANDOM[:12]}"),
        *("DB=jdbc:mysql://db/x?user=a&password=b", "STORE=AccountName=a;AccountKey=b", "PIN=1234"),
        *(f"HOOK=https://hooks.example/T0/{RANDOM}", "JAVA_OPTS=-Xmx1g -Ddb.password=x", "BASIC_AUTH=me:x"),
    ],
)
def test_a_secret_variable_is_withheld_and_named(entry, workspace):
    environ = dict([entry.split("=", 1)])
    assert not command_environment(Permissions.read_only(workspace), environ).keys() & environ.keys()
    assert secret_names(Permissions.read_only(workspace), environ) == (list(environ), [])
    assert secret_names(Permissions.read_only(workspace, pass_env=environ), environ) == ([], [])


def test_settings_about_secrets_pass(workspace):
    entries = """AUTH_URL=https://a.example/auth JWT_ALGORITHM=HS256 SKIP_AUTH=1 TOKEN_TTL=15m MAX_TOKEN=4096
        SSH_KEY=/home/me/.ssh/id PASSWORD_MIN_LENGTH=8 CACHE_KEY=v2 AUTH=basic LANG=en_US.UTF-8
        GITHUB_SHA=3f5175d0eafa8d138c56aed86549bfb59da3d47e TMP=/var/folders/zz/q7Zk2Xv9Lm4Rt8Wb1Nc6Yh3J/T"""
    environ = dict(entry.split("=") for entry in entries.split())
    assert command_environment(Permissions.read_only(workspace), environ).items() >= environ.items()


@pytest.mark.parametrize("user", ["me", "__token__", "x-access-token", "gitlab-ci-token", "a+password"])
def test_an_address_is_kept_without_its_password(workspace, user):
    environ = {"PIP_INDEX_URL": f"https://{user}:hunter2@index.example/simple"}
    permissions = Permissions.read_only(workspace)
    shown = command_environment(permissions, environ)["PIP_INDEX_URL"]
    assert without_digits(shown) == f"https://{user}:{MASK}@index.example/simple"
    for name in ("config", "pip.conf", ".env"):
        line = mask(name, f"url={environ['PIP_INDEX_URL']}\n".encode()).decode()
        assert without_digits(line) == f"url={without_digits(shown)}\n"
    assert secret_names(permissions, environ) == ([], ["PIP_INDEX_URL"])


@pytest.mark.parametrize(
    ("name", "secret", "text"),
    [
        ("init.gradle", "hunter2", "credentials {\n  username 'me'\n  password '@@'\n}\n"),
        ("init.gradle", RANDOM, 'name = "Job"\nvalue = "@@"\n'),
        ("settings.xml", "hunter2", "<property><name>Private-Token</name>\n<value>@@</value></property>"),
        ("gradle.properties", "0a8d93f0" * 5, "systemProp.sonar.login=@@\n"),
        ("config", RANDOM, 'BUNDLE_GEMS__EXAMPLE__COM: "@@"\n'),
        ("NuGet.Config", RANDOM, '<add key="https://n.example/v3" value="@@" />'),
        (".gitconfig", "hunter2", "[http]\n\tproxy = me:@@@proxy.example:8080\n"),
        (
            ".condarc",
            "ab-fa4e0a8d-93f0-4a8d-93f0-2a8d93f0fa4e",
            "channels:\n - https://c.example/t/@@/ours\n",
        ),
        ("pip.conf", RANDOM[:16], "index-url = https://p.example/@@/ours/simple/\n"),
    ],
)
def test_the_users_settings_keep_no_secret(name, secret, text):
    shown = mask(name, text.replace("@@", secret, 1).encode(), wary=True).decode()
    before, _, after = text.partition("@@")
    assert without_digits(shown) == before + MASK.ljust(len(secret) - 5, "x") + after


@pytest.mark.parametrize(
    "text",
    [
        f"email = {RANDOM}@relay.example\nhelper = /nix/store/{RANDOM.lower()}-git/bin/git\n",
        "registry=https://feeds.example/org/fa4e0a8d-93f0-4a8d-93f0-2a8d93f0fa4e/_packaging/npm/\n",
        f"GOSUMDB=sum.example+033de0ae+{RANDOM}\ntarget = 'x86_64-unknown-linux-gnu'\n",
        "image = python:3.12@sha256:0a8d93f0\nurl = git@forge.example:22/a.git\n",
    ],
)
def test_the_users_harmless_settings_stay(text):
    assert mask("config", text.encode(), wary=True) == text.encode()


def test_a_proxy_with_no_scheme_loses_its_password(tmp_path):
    given = command_environment(Permissions.read_only(tmp_path), {"http_proxy": "me:hunter2@proxy:8080"})
    assert without_digits(given["http_proxy"]) == f"me:{MASK}@proxy:8080"


def test_masks_differ_by_setting_and_file_and_never_by_value():
    def masks(path, first, second):
        return mask(path, f"A_TOKEN={first}\nB_TOKEN={second}\n".encode()).decode().split()

    one, other = masks("/a/.env", RANDOM, RANDOM), masks("/b/.env", RANDOM, RANDOM)
    assert len({line.partition("=")[2] for line in (*one, *other)}) == 4
    assert masks("/a/.env", RANDOM[::-1], RANDOM.swapcase()) == one
