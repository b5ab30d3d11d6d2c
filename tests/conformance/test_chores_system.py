import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from policies import Permissions
from policies.permissions import Grant
from tests.conformance.steps import (
    cases,
    fetch,
    host,
    linux_only,
    python,
    read_until,
    sees_the_host,
    serve,
    works,
    write,
)

SHELL = {
    "create edit and delete": "mkdir -p a/b; echo x > a/b/f; sed -i.bak s/x/ok/ a/b/f; cat a/b/f; rm -r a",
    "rename across folders": "mkdir a b; echo ok > a/f; "
    + python("import os; os.rename('a/f', 'b/f')")
    + "; cat b/f",
    "rename a folder": "mkdir -p a/c b; echo ok > a/c/f; "
    + python("import os; os.rename('a', 'b/a')")
    + "; cat b/a/c/f",
    "hard link across folders": "mkdir a b; echo ok > a/f; ln a/f b/f; test a/f -ef b/f; cat b/f",
    "write through a symlink": "mkdir a; ln -s a/f link; echo ok > link; cat a/f",
    "run a new script": "printf '#!/bin/sh\\necho ok' > s; chmod +x s; ./s",
    "run a script in temp": "s=$(mktemp); printf '#!/bin/sh\\necho ok' > $s; chmod +x $s; $s",
    "folders that tools need": 'for d in "$XDG_RUNTIME_DIR" "$TMUX_TMPDIR" ~/.new ~/.config/new '
    '~/.local/share/new ~/.cache/new; do mkdir -p "$d" && touch "$d/new" || exit; done; echo ok',
    "move from temp": "d=$(mktemp -d); echo ok > $d/f; mv $d here; cat here/f",
    "set times": "touch new; touch -t 200101010000 old; test new -nt old; echo ok",
    "copy with modes": "mkdir a; echo ok > a/f; chmod 400 a/f; cp -Rp a b; cat b/f",
    "umask": "umask 077; touch f; mkdir d; test $(find f d -perm 600 -o -perm 700 | wc -l) = 2; echo ok",
    "tar": "mkdir a b; echo ok > a/f; ln -s f a/l; tar czf a.tgz a; tar xzf a.tgz -C b; cat b/a/l",
    "a fifo": "mkfifo p; echo ok > p & cat p",
    "odd names": "mkdir 'a b'; echo ok > 'a b/é\n-\"'; cat 'a b'/*",
    "devices": "head -c 9 /dev/urandom > /dev/null; head -c 9 /dev/zero > /dev/null; echo ok > /dev/stdout",
    "process substitution": "cat <(cat <<< ok) | tee /dev/stderr | cat /dev/stdin",
    "a closed pipe": "set +o pipefail; yes ok | head -1; test ${PIPESTATUS[0]} = 141",
    "signal a child": "sleep 99 & kill $!; wait $! || echo ok",
    "lower limits and priority": "ulimit -n 200; ulimit -c 0; nice -n 5 echo ok",
}

PYTHON = {
    "asyncio woken from a thread": """
        import asyncio, time
        asyncio.run(asyncio.to_thread(time.sleep, 0.01))
    """,
    "asyncio subprocess": """
        import asyncio
        async def main():
            assert await (await asyncio.create_subprocess_exec("true")).wait() == 0
        asyncio.run(main())
    """,
    "shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        made = SharedMemory(create=True, size=9)
        made.buf[0] = 7
        opened = SharedMemory(made.name)
        assert opened.buf[0] == 7
        made.unlink()
    """,
    "a pty": """
        import os
        master, slave = os.openpty()
        os.write(os.open(os.ttyname(slave), os.O_WRONLY), b"x")
        assert os.read(master, 1) == b"x"
    """,
    "tcp on localhost": """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(("localhost", server.getsockname()[1])).sendall(b"x")
        assert server.accept()[0].recv(1) == b"x"
    """,
    "tcp on every address": """
        import socket
        server = socket.create_server(("0.0.0.0", 0))
        socket.create_connection(("127.0.0.1", server.getsockname()[1])).sendall(b"x")
        assert server.accept()[0].recv(1) == b"x"
    """,
    "unix sockets": """
        import os, socket
        for path in ("here.sock", os.environ["TMPDIR"] + "/s"):
            server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
            server.bind(path), server.listen(), client.connect(path), client.sendall(b"x")
            assert server.accept()[0].recv(1) == b"x"
    """,
    "pass a descriptor": """
        import socket
        one, other = socket.socketpair()
        socket.send_fds(one, [b"x"], [1])
        assert socket.recv_fds(other, 1, 1)[1]
    """,
    "sqlite with a write-ahead log": """
        import sqlite3
        sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t as select 1 as a")
        assert sqlite3.connect("db").execute("select a from t").fetchall() == [(1,)]
    """,
    "locks maps and unnamed files": """
        import fcntl, mmap, tempfile
        for folder in (None, "."):
            with tempfile.TemporaryFile(dir=folder) as file:
                fcntl.flock(file, fcntl.LOCK_EX), file.truncate(9)
                mmap.mmap(file.fileno(), 9)[0] = 7
                assert file.read(1) == bytes([7])
    """,
    "know the user and the machine": """
        import getpass, os, platform
        assert os.cpu_count() and platform.node() and os.path.isdir(os.path.expanduser("~"))
    """,
    "reserve more memory than there is": """
        import mmap
        mmap.mmap(-1, 1 << 37, flags=mmap.MAP_PRIVATE, prot=0)
    """,
}


@cases("script", SHELL)
def test_the_shell_works(box, script):
    assert works(box, script) == "ok"


@cases("code", PYTHON)
def test_python_works(box, code):
    assert works(box, python(code) + "; echo ok") == "ok"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_process_pool_works(box, method):
    code = (
        f"from multiprocessing import *\nwith get_context({method!r}).Pool(2) as p: print(p.map(abs, [-1]))"
    )
    assert works(box, python(code)) == "[1]"


@linux_only
def test_a_command_sees_its_own_processes(box):
    assert works(box, "sleep 99 & test -d /proc/$!/fd; cat /proc/self/comm; kill $!") == "cat"


def test_files_belong_to_the_user(box, workspace):
    works(box, "touch made")
    assert (workspace / "made").stat().st_uid == os.getuid()


def test_changes_on_the_host_are_seen_at_once(box, workspace):
    works(box, "true")
    write(workspace, {"new/file": "ok"})
    assert works(box, "echo ! >> new/file; cat new/file") == "ok!"


def test_a_workspace_in_the_systems_temp_folder_works(sandbox, stack):
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="a b,c:"))).resolve()
    works(sandbox(path), "echo ok > file")
    assert (path / "file").read_text() == "ok\n"


def test_a_workspace_cannot_stand_in_for_our_modules(sandbox, workspace):
    write(
        workspace,
        dict.fromkeys(["sandbox/__init__.py", "socket.py", "sitecustomize.py"], "raise SystemExit(9)"),
    )
    assert works(sandbox(), "echo ok") == "ok"


@sees_the_host
def test_an_ordinary_file_elsewhere_is_readable_with_read_all(sandbox, outside, home):
    write(outside, {"notes": "o"}), write(home, {".config/tool/settings": "k"})
    assert works(sandbox(read="all"), f"cat {outside}/notes ~/.config/tool/settings") == "ok"


def test_read_only_can_read_and_use_temp(repository, sandbox):
    box = sandbox(mode=Permissions.read_only)
    assert works(box, "git status --short; git log > $TMPDIR/log; grep -c first $TMPDIR/log") == "1"


def test_temp_lasts_between_commands_and_across_a_grant(box, outside):
    works(box, "echo ok > $TMPDIR/kept")
    assert works(box, "cat $TMPDIR/kept", grants=[Grant("write", str(outside))]) == "ok"


def test_a_server_answers_later_commands_and_survives_a_grant(box, workspace, outside):
    write(workspace, {"page": "ok"})
    url, grants = serve(box) + "/page", [Grant("write", str(outside))]
    assert works(box, fetch(url)) == works(box, fetch(url), grants=grants) == "ok"
    box.update(box.permissions.with_grants(grants))
    assert works(box, f"touch {outside}/file; {fetch(url)}") == "ok"


def test_a_server_on_a_unix_socket_answers_later_commands(box):
    start = "import socket; s = socket.socket(socket.AF_UNIX); "
    server = "s.bind('s'); s.listen(); print('ready', flush=True); s.accept()[0].sendall(b'ok')"
    read_until(box.spawn(python(start + server)), b"ready")
    assert works(box, python(start + "s.connect('s'); print(s.recv(2).decode())")) == "ok"


def test_an_interactive_program_is_driven_through_a_tty(box):
    process = box.spawn('test -t 0 && read -p "name? " name < /dev/tty && echo "hi $name"', tty=True)
    read_until(process, b"name? ")
    process.write(b"you\n")
    read_until(process, b"hi you")


def test_input_arguments_variables_and_status_pass_unchanged(box, workspace):
    host("mkdir sub", workspace)
    argv = ["bash", "-c", 'cat; echo "$0|$A|${PWD##*/}"; exit 7', "a 'b' $c"]
    result = box.run(argv, input=b"\0\xff", cwd=str(workspace / "sub"), env={"A": "1", "PATH": os.defpath})
    assert (result.returncode, result.stdout) == (7, b"\0\xffa 'b' $c|1|sub\n")


def test_commands_run_side_by_side_from_threads(box):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: int(works(box, f"echo {n}")), range(16))) == list(range(16))
