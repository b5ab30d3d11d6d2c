import os
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from policies.permissions import Grant, Permissions
from sandbox import Denial, Sandbox, denials
from sandbox.denials import describe
from sandbox.explain import from_output
from tests.support.needs import need


@pytest.fixture
def explain(workspace, outside, home):
    (workspace / ".git").mkdir()
    (workspace / "src").mkdir()
    (home / ".ssh").mkdir()
    for path in (workspace / ".git/config", outside / "old", home / ".ssh/key"):
        path.touch()

    def explain(output, command="make", cwd=workspace, mode="workspace-write"):
        def fill(text):
            return text.replace("OUT", str(outside)).replace("HOME", str(home))

        permissions = Permissions.for_mode(mode, workspace)
        return from_output.explain(os.fsencode(fill(output)), permissions, str(cwd), fill(command))

    return explain


@pytest.mark.parametrize(
    ("output", "command"),
    [
        ("touch: cannot touch 'OUT/a b': Read-only file system", "x"),
        ("touch: cannot touch \u2018../outside/a b\u2019: Permission denied\r\n", "x"),
        ("/bin/sh: 1: cannot create OUT/a b: Read-only file system", "x"),
        ("bash: line 1: OUT/a b: Operation not permitted", "x"),
        ("touch: cannot touch 'a b': Read-only file system", "cd OUT && touch 'a b'"),
        ("tar: new: Cannot open: Read-only file system", "tar -xf x.tar -C ../outside"),
        ("tar: new: Cannot mkdir: Permission denied", "tar -xf x.tar --directory=OUT"),
        ("OSError: [Errno 30] Read-only file system: 'OUT/new'", "x"),
        ("Error: EROFS: read-only file system, open 'OUT/new'", "x"),
        ("Error: ENOENT: no such file or directory, mkdir 'OUT/new'", "x"),
        (
            "error: failed to create `OUT/new`\n\nCaused by:\n  Read-only file system (os error 30)",
            "x",
        ),
        (
            "make: Entering directory 'OUT'\n/usr/bin/ld: cannot open output file new: Read-only file system",
            "x",
        ),
        ("open OUT/new: read-only file system", "x"),
        ("java.io.FileNotFoundException: OUT/new (Read-only file system)", "x"),
        ("System.IO.IOException: Read-only file system : 'OUT/new'", "x"),
        ("java.nio.file.AccessDeniedException: OUT/new", "x"),
        ("Permission denied @ rb_sysopen - OUT/new (Errno::EACCES)", "x"),
        ("sed: couldn't open temporary file OUT/sedAb12: Read-only file system", "x"),
        ("rm: cannot remove 'OUT/old': Read-only file system", "x"),
        ("mv: cannot move 'src' to 'OUT/new': Read-only file system", "x"),
        ("\x1b[31merror\x1b[0m: cannot write \x1b[1mOUT/new\x1b[0m: Read-only file system", "x"),
    ],
)
def test_each_tools_wording_of_a_refused_write_yields_the_folder(output, command, explain, outside):
    (denial,) = explain(output, command)
    assert (denial.kind, denial.grant) == ("write", Grant("write", str(outside)))
    assert denial.target.startswith(f"{outside}/")


def test_a_file_that_exists_is_granted_alone(explain, outside):
    (denial,) = explain("bash: OUT/old: Read-only file system")
    assert denial.grant == Grant("write", str(outside / "old"))
    assert f"grant write {outside}/old" in denials.describe(denial)


@pytest.mark.parametrize("name", [".netrc", ".bashrc"])
def test_a_grant_that_would_not_lift_the_denial_is_not_offered(name, explain, home):
    output = f"touch: cannot touch 'HOME/{name}': Read-only file system"
    (denial,) = explain(output)
    assert denial.grant is None and "created it" in denial.rule
    (home / name).touch()
    assert explain(output)[0].grant == Grant("write", str(home / name))


def test_gits_config_is_found_from_a_subfolder(explain, workspace):
    output = "error: could not write config file .git/config: Device or resource busy"
    (denial,) = explain(output, "git config a.b c", workspace / "src")
    assert (denial.target, denial.rule) == (str(workspace / ".git/config"), "protected")


@pytest.mark.parametrize("error", ["Permission denied", "No such file or directory"])
def test_a_hidden_file_is_a_denied_read(error, explain, home):
    (denial,) = explain(f"cat: HOME/.ssh/key: {error}")
    assert (denial.kind, denial.rule, denial.grant) == ("read", "hidden", Grant("read", f"{home}/.ssh/key"))


@pytest.mark.parametrize("mode", ["workspace-write", "read-only"])
@pytest.mark.parametrize(
    ("output", "command"),
    [
        ("cat: OUT/sandbox/denied: No such file or directory", "x"),
        ("Error: ENOENT: no such file or directory, mkdir 'OUT/absent/new'", "x"),
        ("cat: HOME/.aws/credentials: No such file or directory", "x"),
        ("bash: OUT/old: Permission denied", "OUT/old --help"),
        ("git@example.com: Permission denied (publickey).", "x"),
        ("bash: line 1: kill: (1) - Operation not permitted", "x"),
        ('app.py:3:    raise OSError("OUT/new: Permission denied")', "grep -rn denied ."),
        ("Permission denied", "x"),
        ("The sandbox says permission denied when OUT/new is written", "x"),
        ("Network is unreachable", "cat notes"),
        ("ls: cannot access '/proc/1/root/': Permission denied", "x"),
        ("bash: /proc/1/mem: Permission denied", "x"),
    ],
)
def test_an_ordinary_failure_is_no_denial(output, command, mode, explain):
    assert explain(output, command, mode=mode) == []


@pytest.mark.parametrize(
    ("output", "command"),
    [
        ("curl: (7) Failed to connect to localhost port PORT after 0 ms: Couldn't connect to server", "x"),
        ("Error: connect ECONNREFUSED 127.0.0.1:PORT", "x"),
        ('connection to server at "localhost" (127.0.0.1), port PORT failed: Connection refused', "x"),
        ("HTTPConnectionPool(host='localhost', port=PORT): [Errno 111] Connection refused", "x"),
        (
            "ConnectionRefusedError: [Errno 111] Connection refused",
            "python -c \"connect(('127.0.0.1', PORT))\"",
        ),
    ],
)
def test_a_refused_port_is_a_denial_only_while_the_host_listens(output, command, explain):
    with socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        port = str(service.getsockname()[1])
        texts = output.replace("PORT", port), command.replace("PORT", port)
        assert explain(*texts) == []
        service.listen()
        assert [denial.grant for denial in explain(*texts)] == [Grant("port", port)]


@pytest.mark.parametrize(
    ("output", "command"),
    [
        ("ssh: Could not resolve hostname example.com: Temporary failure in name resolution", "x"),
        ("curl: (6) Could not resolve host: example.com", "x"),
        ("Error: getaddrinfo EAI_AGAIN example.com", "x"),
        ("OSError: [Errno 101] Network is unreachable", "python -c \"connect(('example.com', 80))\""),
    ],
)
def test_going_round_the_proxy_is_a_denial_that_no_grant_lifts(output, command, explain):
    assert [(d.kind, d.target, d.grant) for d in explain(output, command)] == [("host", "example.com", None)]


@pytest.mark.parametrize(
    ("output", "script", "denied"),
    [
        ("touch: cannot touch 'OUT/new': No such file or directory", "x", True),
        ("bash: line 1: OUT/new: No such file or directory", "echo x > OUT/new", True),
        ("[Errno 2] No such file or directory: 'OUT/new'", "python -c \"open('OUT/new', 'w')\"", True),
        ("cat: OUT/new: No such file or directory", "cat OUT/new", False),
        ("touch: cannot touch 'OUT/a/new': No such file or directory", "x", False),
    ],
)
def test_a_write_to_a_folder_that_a_container_lacks_is_a_denial(output, script, denied, workspace, outside):
    permissions = Permissions.workspace_write(workspace)._replace(readable=("/usr",))
    output, script = (text.replace("OUT", str(outside)) for text in (output, script))
    found = from_output.explain(output.encode(), permissions, str(workspace), script)
    assert [denial.grant for denial in found] == [Grant("write", str(outside))] * denied


def test_a_flood_of_errors_gives_few_denials_and_the_last_is_seen(explain):
    flood = "".join(f"touch: cannot touch 'OUT/{n}': Read-only file system\n" for n in range(20_000))
    assert [denial.kind for denial in explain(flood + "cat: HOME/.ssh/key: Permission denied")] == [
        "write",
        "read",
    ]


WORDS = ["Permission denied", "Read-only file system", "Connection refused", "EAI_AGAIN", "cd ", "localhost:"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*WORDS, *"'/.: \n\0`9", "x" * 5000]) | st.text(max_size=2)).map("".join))
def test_any_output_is_explained_without_an_error(explain, text):
    assert len(explain(text, text)) <= from_output.MAX_DENIALS


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("bash", "echo x > OUT/new | cat"),
        ("bash", "cd OUT && echo x >> old"),
        ("sed", "sed -i s/a/b/ OUT/old"),
        ("rm", "rm OUT/old"),
        ("mkdir", "mkdir -p OUT/a/b"),
        ("tar", "tar -cf x.tar file && tar -xf x.tar -C OUT"),
        ("git", "git config core.pager less"),
        ("git", "echo x > .git/hooks/pre-push"),
        ("cat", "cat ~/.ssh/key"),
        ("cat", "cat master.key"),
        ("python3", "python3 -c \"open('OUT/new', 'w')\""),
        ("node", "node -e \"fs.writeFileSync('OUT/new', '')\""),
    ],
)
def test_the_grant_offered_for_a_real_denial_lifts_it(program, script, workspace, outside, home):
    need(program)
    os.system(
        f"cd {workspace}; git init -q; mkdir ~/.ssh; echo a | tee master.key file {outside}/old > ~/.ssh/key"
    )
    looks_first = script.startswith(("cd", "sed", "tar"))  # a closed folder stops them before they write
    script = "set -o pipefail; " + script.replace("OUT", str(outside))
    with Sandbox(Permissions.workspace_write(workspace)) as box:
        (denial,) = box.run(script).denials
        again = box.run(script, grants=[denial.grant])
        if looks_first and denial.kind == "read":
            again = box.run(script, grants=[denial.grant, *(each.grant for each in again.denials)])
    assert (again.returncode, list(again.denials)) == (0, []), again.stderr


def test_a_kind_that_only_stored_records_have_is_still_described():
    assert "/w/.mcp.json (a reason)" in describe(Denial("quarantine", "/w/.mcp.json", "a reason"))


@pytest.mark.parametrize(
    ("script", "readable", "kind"),
    [
        ("git fetch", False, "read"),
        ("mkdir sub; cd sub; git pull origin main", False, "read"),
        ("git clone file://OUT/r copy", False, "read"),
        ("git clone OUT/r.git copy", False, "read"),
        ("git push origin main", False, "write"),
        ("git push origin main", True, "write"),
        ("git push ../outside/none.git main", False, None),
        ("git push origin main:other", True, None),  # not a fast-forward
    ],
)
def test_a_local_remote_is_named_with_the_grant_that_opens_it(script, readable, kind, workspace, outside):
    commit, remote = "git commit -q --allow-empty -m", outside / "r.git"
    os.system(
        f"cd {workspace}; git init -q; git init -q --bare {remote}; git remote add origin ../outside/r.git;"
        f"{commit} a; git push -q origin main; {commit} b; git push -q origin main:other; {commit} c --amend"
    )
    script = script.replace("OUT", str(outside))
    with Sandbox(Permissions.workspace_write(workspace, allow_read=[remote] * readable)) as box:
        failed = box.run(script)
        grants = [denial.grant for denial in failed.denials]
        assert failed.returncode and grants == ([Grant(kind, str(remote))] if kind else [])
        assert (box.run(script, grants=grants).returncode == 0) == bool(kind)
