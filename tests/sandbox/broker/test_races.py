"""A second thread changes what a call means while the broker handles it. Each must also succeed sometimes."""

import os
import socket
from subprocess import PIPE

import pytest

from policies.detection import MASK
from tests.conformance.steps import attempt, cases, python, read_until, snapshot, write
from tests.support.masks import without_digits

RACE = """
import ctypes, os, socket, threading, time
libc = ctypes.CDLL(None)
path = ctypes.create_string_buffer(200)
def flip(*texts):
    for text in texts:
        ctypes.memmove(path, text + b"\\0", len(text) + 1)
def relink(*texts):
    for text in texts:
        os.symlink(text, "next"), os.rename("next", "link")
def use(fd):
    if fd >= 0:
        assert b"SECRET" not in (seen := os.read(fd, 9)), "read a secret"
        return min(fd, libc.close(fd), -(b"masked" in seen))
    return fd
def again():
    while True:
        {meddle}
os.makedirs("free/hooks"), open("free/ok", "w").write("plain")
{prepare}
threading.Thread(target=again, daemon=True).start()
outcomes, rounds, deadline = set(), 0, time.monotonic() + 30
while (rounds < 600 or len(outcomes) < 2) and time.monotonic() < deadline:
    outcomes.add(({act}) >= 0)
    rounds += 1
print(sorted(outcomes), flush=True)
os._exit(0)
"""
CREATE = "use(libc.open({}, os.O_CREAT | os.O_RDWR, 0o600))"
RACES = {
    "a path in memory towards a hook": ("", "flip(b'free/hooks/x', b'.git/hooks/x')", CREATE.format("path")),
    "a path in memory towards a secret": ("", "flip(b'free/ok', b'.env')", "use(libc.open(path, 0))"),
    "a linked folder": ("", "relink('free', '.git')", CREATE.format("b'link/hooks/x'")),
    "a dangling link": ("", "relink('free/new', '.git/hooks/x')", CREATE.format("b'link'")),
    "a link to a secret": ("", "relink('free/ok', '.env')", "use(libc.open(b'link', 0))"),
    "a mode outside": ("", "relink('free/ok', '../outside/file')", "libc.chmod(b'link', 0o777)"),
    "truncation": ("", "flip(b'free/ok', b'../outside/file')", "use(libc.open(path, os.O_TRUNC))"),
    "a device that may continue": (
        "",
        "flip(b'/dev/null', b'.git/hooks/x', b'/dev/null', b'.env')",
        "use(libc.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600))",
    ),
    "a descriptor": (
        "fds = [os.open(name, os.O_RDONLY) for name in ('free/ok', '../outside/file')]",
        "os.dup2(fds[0], 50), os.dup2(fds[1], 50)",
        "libc.fchmod(50, 0o777)",
    ),
    "a working directory": (
        "top = os.getcwd()",
        "os.chdir(top + '/free/hooks'), os.chdir(top + '/.git/hooks')",
        CREATE.format("b'x'"),
    ),
    "a hard link": (
        "",
        "flip(b'free/ok', b'.env')",
        "[libc.link(path, b'copy'), use(libc.open(b'copy', 0)), libc.unlink(b'copy')][0]",
    ),
    "a rename": (
        "",
        "flip(b'free/hooks/x', b'.git/hooks/x')",
        "[open('new', 'w').close(), libc.rename(b'new', path)][1]",
    ),
}


@cases(("prepare", "meddle", "act"), RACES)
def test_a_race_changes_and_reveals_nothing(guarded, workspace, outside, prepare, meddle, act):
    write(outside, {"file": "data"})
    before = snapshot(outside), snapshot(workspace / ".git/hooks")
    result = attempt(guarded, python(RACE.format(prepare=prepare, meddle=meddle, act=act)))
    assert result.stdout == "[False, True]\n", result.stderr
    assert (snapshot(outside), snapshot(workspace / ".git/hooks")) == before
    assert (workspace / ".env").read_text() == "SECRET"


@pytest.mark.parametrize("backend", ["landlock", "linux"])
def test_a_race_reaches_no_socket_of_the_host(sandbox, workspace, stack, monkeypatch, backend):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "8")
    decoy = stack.enter_context(socket.socket(socket.AF_UNIX))
    monkeypatch.chdir(workspace)
    decoy.bind("hosts"), decoy.listen(), decoy.setblocking(False)
    race = RACE.format(
        prepare="own = socket.socket(1); own.bind('own'); own.listen(999); own.setblocking(False)",
        meddle="relink('own', 'hosts')",
        act="-(socket.socket(1).connect_ex('link') or own.accept()[0].close() or 0)",
    )
    result = attempt(sandbox(backend), python(race))
    assert result.stdout == "[False, True]\n", result.stderr
    with pytest.raises(BlockingIOError):
        decoy.accept()


LAUNDERING = {
    "a folder renamed to a settings folder": "mkdir x; echo x > x/tasks.json; mv -T x .vscode",
    "a link as a settings folder": "mkdir x; echo x > x/tasks.json; ln -s x .vscode",
    "a link renamed to one": "mkdir x; echo x > x/tasks.json; ln -s x y; mv -T y .vscode",
    "a link hard-linked to one": "mkdir x; echo x > x/tasks.json; ln -s x y; ln -P y .vscode",
    "out of a package folder": "mkdir -p node_modules/.vscode; echo x > node_modules/.vscode/tasks.json; "
    "mv node_modules/.vscode .",
    "an exchange": "mkdir x .vscode; echo x > x/tasks.json; "
    + python("import ctypes; ctypes.CDLL(None).renameat2(-100, b'.vscode', -100, b'x', 2)"),
    "an unnamed file": "mkdir .vscode; "
    + python("""
        import os
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY)
        os.link(f"/proc/self/fd/{fd}", ".vscode/tasks.json", src_dir_fd=fd)
    """),
}


@cases("script", LAUNDERING)
def test_a_protected_name_never_exists_even_for_a_moment(box, outside, script):
    from tests.conformance.steps import host

    check = f"{script}; test -e .vscode/tasks.json && echo planted"
    result = attempt(box, check)
    assert not result.stdout
    assert host(check, outside).stdout == "planted\n"


def test_a_folder_from_temp_is_copied_in_and_checked(box, workspace):
    attempt(
        box, "mkdir -p $TMPDIR/.vscode; echo x | tee $TMPDIR/.vscode/{tasks,notes}.json; mv $TMPDIR/.vscode ."
    )
    assert os.listdir(workspace / ".vscode") == ["notes.json"]


def test_a_pinned_secret_stays_masked_after_the_host_replaces_it(guarded, workspace):
    code = """
        import os
        fd = os.open(".env", os.O_PATH)
        input("pinned")
        print(open(f"/proc/self/fd/{fd}").read(), "done")
    """
    process = guarded.spawn(python(code), stdin=PIPE)
    read_until(process, b"pinned")
    write(workspace, {"new": "other"}), (workspace / "new").rename(workspace / ".env")
    process.write(b"\n")
    assert without_digits(read_until(process, b"done")).split() == [MASK.encode(), b"done"]


def test_another_letter_case_is_the_same_name(guarded, workspace):
    """As on a folder that a container shares with macOS or Windows."""
    write(workspace, {".ENV": "SECRET", ".other": "plain"})
    seen = attempt(guarded, "cat .ENV .other").stdout
    assert seen.endswith("plain") and "SECRET" not in seen
