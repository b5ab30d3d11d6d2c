import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies import Credential, Enforcement, Grant, Permissions, PolicyError, masked_secrets, request_rules
from policies.environment import command_environment
from policies.grant_effects import opened_by
from policies.grants import make_grant
from policies.instructions import render
from policies.narrowing import writing_only_in
from policies.tables.presets import PRESETS
from sandbox.credentials.headers import Scrubber

SECRET = "Zq81mXw4TkRb27LcVn95HsYd"


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        (
            "get /a/**",
            "GET /a/b, HEAD /a/b/c/, GET /%61/b%20c",
            "GET /a, GET /a/, GET /ab/c, PUT /a/b, get /a/b",
        ),
        ("GET /a/**", "GET /a/.b", "GET /a/../b, GET /a/%2E%2e/b, GET /a/..%2fb, GET /a/%252e, GET /a/b\\c"),
        (
            "GET /a/**",
            "GET /a/b%2fc",
            "GET /a/..;/b, GET /a//b, GET //a/b, GET /a%2fb, GET /a/%00, GET /a/%c0%ae",
        ),
        ("* /a/*", "PUT /a/b, DELETE /a/b/", "PUT /a/, PUT /a/b/c, PUT /a/b%2Fc, PUT /a/#"),
        ("GET /@acme%2f*", "GET /@acme%2Fui", "GET /@acme/ui, GET /@acme%2f..%2fx, GET /@acmex%2fui"),
        ("POST /**/*.git/up", "POST /a/b/c.git/up", "POST /c.git/up, POST /a/c.git/down;/x.git/up"),
        ("GET /**", "GET /, GET /a%25/../b", "POST /"),
        ("GET /[ab]", "GET /[ab]", "GET /a"),
    ],
)
def test_a_rule_allows_what_it_says(rule, allowed, refused):
    rules = [request_rules.parse(rule)]
    for request in (*allowed.split(", "), *refused.split(", ")):
        assert request_rules.allows(rules, *request.split()) == (request in allowed.split(", ")), request


def readings(path):
    """As one server or another would route it."""
    for decoded in (path, unquote(path), unquote(unquote(path))):
        for text in (decoded, decoded.replace("\\", "/"), re.sub(";[^/]*", "", decoded)):
            for cut in (text, re.split("[;?#\0]", text)[0], re.sub(" +(?=/|$)", "", text)):
                yield unquote(posixpath.normpath(cut))


PIECES = "/ / / a a b . .. %2e %2E %2f %5c %25 %252e %252f \\ ; %3b # %23 %3f %00 %20 %61 %ff * %"


@given(
    st.sampled_from(["", "/a/", "/a/b/"]), st.lists(st.sampled_from(PIECES.split()), max_size=8).map("".join)
)
@settings(max_examples=600)
def test_no_server_reads_an_allowed_path_as_one_outside_the_rule(start, rest):
    for rule, inside in (("GET /a/**", "/a/.+"), ("GET /a/*/b", "/a/[^/]+/b")):
        if request_rules.allows([rule], "GET", start + rest):
            assert all(re.fullmatch(inside, path) for path in readings(start + rest))


def test_a_long_path_is_judged_without_backtracking():
    assert not request_rules.allows(["GET /**/**/**/*a*a*a*b/**/c"], "GET", "/aaaaaaaa" * 7000)


@given(st.lists(st.sampled_from([b"abcabd", b"abc", b"ab", b"x"])).map(b"".join), st.integers(1, 7))
def test_a_reply_is_scrubbed_however_it_is_cut(data, size):
    pieces = (data[at : at + size] for at in range(0, len(data), size))
    assert b"".join(Scrubber([b"abcabd"]).stream(pieces)) == data.replace(b"abcabd", b"******")


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (SECRET, "is NAME=HOST"),
        (f"KEY={SECRET}", "one exact name"),
        ("KEY=*.example.com", "one exact name"),
        ("KEY=https://example.com", "one exact name"),
        (f"{SECRET}=example.com", "not its value"),
        (f"{SECRET}-x=example.com", "not its value"),
        ("INDEX=example.com", "no password for https://example.com:443"),
        (".env:ABSENT=example.com", "holds no ABSENT"),
        ("UNSET=example.com", "UNSET is not set"),
        (".npmrc=example.com", "is not a file"),
        (Credential("c", ("example.com",)), "It needs env"),
        (Credential("c", (), env="KEY"), "It needs hosts"),
        (Credential("c", "example.com", env="KEY"), "are lists"),
        (Credential("c", ("example.com",), env="KEY", allow=("/repos",)), "is not a rule"),
        (Credential("c", ("example.com",), env="KEY", allow=("GET /a?b=1",)), "is not a rule"),
        (Credential("c", ("example.com",), env="KEY", header="A: b"), "name of a header"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(workspace, monkeypatch, given, error):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setenv("INDEX", f"https://me:{SECRET}@example.com:8443/simple")
    (workspace / ".env").write_text(f"URL=https://me:{SECRET}@example.com/\n")
    with pytest.raises(PolicyError, match=error) as raised:
        Permissions.workspace_write(workspace, credentials=[given])
    assert SECRET.lower() not in str(raised.value).lower()


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        (".npmrc", "\ufeff//a.example.com/:_authToken = {0}\r\n//b.example.com/:_authToken=x{0}\r\n", ["/"]),
        (".npmrc", "//a.example.com/:_auth={0}\n//A.example.com/p/1/:_authToken='{0}'\n", ["/p/1/", "/"]),
        (".npmrc", "//a.example.com:8443/:_authToken={0}\n_authToken={0}\n", []),
        (".netrc", "machine a.example.com login u password {0}\ndefault login u password x{0}\n", ["/"]),
        ("pip.conf", "index-url = https://u:{0}@a.example.com/simple https://u:x{0}@b.example.com\n", ["/"]),
        ("uv.toml", 'url = "https://{0}@a.example.com"\nother = "http://u:x{0}@a.example.com"\n', ["/"]),
        (".env", "API_KEY={0}\n", []),
    ],
)
def test_a_file_gives_a_host_only_its_own_secrets(workspace, name, text, found):
    (workspace / name).write_text(text.format(SECRET))
    masked = masked_secrets.in_file(str(workspace / name), "", "a.example.com:443")
    assert [(each.secret, each.path) for each in masked] == [(SECRET, path) for path in found]


def test_a_grant_opens_one_secret_toward_one_host(workspace, outside, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setenv("OPENAI_API_KEY", "the-models-own-key")
    for folder in (workspace, outside):
        (folder / ".env").write_text(f"KEY={SECRET}\nCOPY_KEY=the-models-own-key\n")
    old = Permissions.workspace_write(workspace)._replace(stand_ins=((f"{workspace}/.env", b""),))
    grants = [
        make_grant("credential", f"{s}=API.example.com", old, str(workspace)) for s in ("$KEY", ".env:KEY")
    ]
    assert grants[0] == Grant("credential", "KEY=api.example.com:443")
    assert opened_by(grants, old) == tuple(
        f"use the secret {source} in any request to api.example.com:443"
        for source in ("KEY", f"{workspace}/.env:KEY")
    )
    assert not opened_by(grants, old.with_grants(grants))
    refused = {
        "OPENAI_API_KEY": "model's own key",
        ".env:COPY_KEY": "model's own key",
        f"{outside}/.env:KEY": "no masked secret",
        ".env": "name one",
    }
    for source, error in refused.items():
        with pytest.raises(PolicyError, match=error):
            make_grant("credential", f"{source}=api.example.com", old, str(workspace))


def test_the_model_is_told_and_commands_lose_the_value(workspace, monkeypatch):
    monkeypatch.setenv("PLAIN", "an ordinary phrase")
    forge = Credential("forge", ("api.example.com",), env="PLAIN", allow=("GET /a/**",))
    permissions = Permissions.workspace_write(workspace, credentials=[forge], allow_presets=PRESETS)
    assert not {"PLAIN", "COPY"} & set(
        command_environment(permissions, dict.fromkeys(("PLAIN", "COPY"), "an ordinary phrase"))
    )
    text = render(permissions, "never", Enforcement("linux", frozenset({"network"}), "/tmp"))
    assert "`$PLAIN to api.example.com (only GET /a/**)`" in text and text.count("(read only)") == len(
        PRESETS
    )
    assert "no outside host" not in text and not permissions.network.hosts


def test_plan_mode_keeps_only_the_requests_that_read(workspace, monkeypatch):
    monkeypatch.setenv("PLAIN", "word")
    rules = (), ("* /a/**", "PUT /b"), ("PUT /b",)
    held = [Credential("c", ("example.com",), env="PLAIN", allow=allow) for allow in rules]
    planning = writing_only_in(Permissions.workspace_write(workspace, credentials=held), None)
    kept = [credential.allow for credential in planning.network.credentials]
    assert kept == [("GET /**", "POST /**/git-upload-pack"), ("GET /a/**", "POST /a/**/git-upload-pack")]
    assert "PLAIN" not in command_environment(planning, {"PLAIN": "word"})


def test_a_flag_or_a_grant_lifts_no_rule_of_a_table(workspace, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    table = Credential("forge", ("a.example.com:443",), env="KEY", allow=("GET /a",))
    permissions = Permissions.workspace_write(workspace, credentials=[table, "KEY=a.example.com"])
    same, other = (Grant("credential", f"KEY={host}.example.com:443") for host in "ab")
    assert permissions.with_grants([same]).network.credentials == (table,)
    assert len(permissions.with_grants([other]).network.credentials) == 2


def test_the_sizes_of_a_replys_pieces_say_nothing_of_the_secret():
    def sizes(guess):
        return [len(piece) for piece in Scrubber([SECRET.encode()]).stream([b"." * 99 + guess, b"." * 99])]

    assert sizes(SECRET[:9].encode()) == sizes(b"123456789")
