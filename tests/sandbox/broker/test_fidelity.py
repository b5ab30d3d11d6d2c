"""What the broker does on a command's behalf must be what the kernel would have done."""

import os
import runpy
import signal
import types

import pytest

from sandbox.broker import handlers, syscall_table
from tests.conformance.steps import host, python, read_until, works

CALLS = r"""
import ctypes, errno, fcntl, os, socket, stat
from os import *
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
def mode(path):
    return oct(lstat(path).st_mode)
mkdir("t"), chdir("t"), mkdir("d"), mkdir("e"), close(open("f", O_CREAT)), umask(0o027)
for name, text in dict(l="f", ld="d", dangling="e/made", loop="loop", here="/proc/self/cwd").items():
    symlink(text, name)
d, f, pinned = open("d", O_RDONLY), open("f", O_RDONLY), open("f", O_PATH)
for step in '''
open("", O_WRONLY); open("f/", O_WRONLY); open("new/", O_CREAT); open("d", O_WRONLY); open("d", O_CREAT)
open("f", O_DIRECTORY); open("l", O_WRONLY | O_NOFOLLOW); open("loop", O_WRONLY); open("x/y", O_CREAT)
open("l", O_CREAT | O_EXCL); open("dangling", O_CREAT | O_EXCL); open("f", O_WRONLY, dir_fd=99)
open("dangling", O_CREAT | O_WRONLY, 0o666); mode("e/made")
open("x" * 300, O_CREAT); open("a/" * 3000, O_CREAT)
open("in", O_CREAT, dir_fd=d); open("ld/../e/up", O_CREAT); open("here/d/magic", O_CREAT)
sorted(listdir("ld"))
open("x", O_CREAT, dir_fd=f); c(libc.open(8, O_WRONLY)); open("/proc/thread-self/cwd/f", O_RDWR)
write(open(f"/dev/fd/{pinned}", O_WRONLY), b"abc"); read(f, 9); open("/dev/fd/98", O_WRONLY)
fcntl.fcntl(open("f", O_WRONLY | O_APPEND), fcntl.F_GETFL); get_inheritable(libc.open(b"f", O_WRONLY))
get_inheritable(open("f", O_WRONLY)); int(read(open("/proc/self/stat", O_RDONLY), 99).split()[0]) == getpid()
link(f"/proc/self/fd/{open('.', O_TMPFILE | O_RDWR, 0o666)}", "named", src_dir_fd=d); mode("named")
mkdir("m/"); mode("m"); mkdir("m"); mkdir("."); mkdir("/"); mkdir("/usr"); mkdir("l"); mkdir("d/..")
rmdir("d"); rmdir("."); rmdir("ld"); rmdir("f"); rmdir("m/"); unlink("d"); unlink("f/"); unlink("/usr/absent")
mkfifo("p"); mode("p"); open("p", O_WRONLY | O_NONBLOCK); symlink("x", "f"); symlink("", "empty")
link("l", "l2", follow_symlinks=False); mode("l2"); link("d", "d2"); link("absent", "x"); link("f", "l")
rename("absent", "x"); rename("f", "d"); rename("d", "f"); rename("d", "d/x"); rename("e/", "d/e/")
c(libc.renameat2(-100, b"p", -100, b"f", 1)); c(libc.renameat2(-100, b"p", -100, b"named", 2)); mode("p")
chmod("l", 0o604); mode("f"); fchmod(f, 0o640); mode("f"); chmod("absent", 0); fchmod(97, 0)
chown("l", -1, getgid()); lchown("dangling", -1, -1); truncate("l", 1); lstat("f").st_size; truncate("d", 0)
utime("l", ns=(1, 2)); lstat("f").st_mtime_ns; utime("l", (5, 6), follow_symlinks=False); lstat("l").st_mtime
utime(f, (7, 8)); lstat("f").st_mtime; utime("f"); lstat("f").st_mtime > 9; truncate("f", -1)
setxattr("l", "user.a", b"v"); getxattr("f", "user.a"); removexattr(f, "user.a"); removexattr("f", "user.a")
fchmod(libc.memfd_create(b"m", 0), 0o600); open(f"/dev/fd/{pipe()[1]}", O_WRONLY)
open("/dev/null", O_WRONLY | O_TRUNC)
(s := socket.socket(1)).bind(getcwd() + "/s"); s.getsockname() == getcwd() + "/s"; mode("s")
(u := socket.socket(1)).bind("d/s"); u.getsockname(); (u := socket.socket(1)).bind("./t"); u.getsockname()
mkdir("g (deleted)"); close(open("g (deleted)/.envrc", O_CREAT | O_WRONLY)); listdir("g (deleted)")
close(open(".envrc", O_CREAT | O_WRONLY)); chmod(".envrc", 0); chmod(".envrc", 0o600); mode(".envrc")
chmod(".envrc", 0); unlink(".envrc"); mkdir("r"); close(open("r/f", O_CREAT)); chmod("r", 0o555)
open("r/n", O_CREAT); open("r/f", O_CREAT | O_EXCL); rename("r/f", "rf"); chmod("r", 0o755)
mkdir("gone"); chdir("gone"); rmdir("../gone"); open("x", O_CREAT); mkdir("../beside"); chdir("..")
socket.socket(1).bind("s"); socket.socket(1).connect("s"); socket.socket(1).connect("absent")
(pair := socket.socketpair(type=socket.SOCK_DGRAM))[0].send(b"ab"); pair[0].send(b"c"); pair[1].recv(9)
kill(getpid(), 0); kill(2**22 + 1, 0); killpg(2**22 + 1, 0)
'''.strip().replace("\n", "; ").split("; "):
    try:
        result = eval(step)
        print(step, "->", "descriptor" if step.startswith("open") else result)
    except OSError as error:
        print(step, "->", errno.errorcode[error.errno])
"""


@pytest.mark.parametrize("which", ["box", "guarded"])
def test_each_call_ends_as_it_does_without_a_sandbox(request, outside, which):
    expected = host(python(CALLS), outside).stdout.splitlines()
    assert len(expected) > 100
    assert works(request.getfixturevalue(which), python(CALLS)).splitlines() == expected


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_table_has_the_numbers_that_libseccomp_knows(machine, monkeypatch):
    import pyseccomp

    monkeypatch.setattr(os, "uname", lambda: types.SimpleNamespace(machine=machine))
    numbers = runpy.run_path(syscall_table.__file__)["ALL"]
    for name in (
        handlers.FILES | handlers.SOCKETS | handlers.SYSTEM_V | handlers.PROCESSES
    ).keys() | numbers.keys():
        assert name in handlers.FILES | handlers.SOCKETS | handlers.SYSTEM_V | handlers.PROCESSES
        if name != "fchmodat2":  # too new for some
            number = pyseccomp.resolve_syscall(getattr(pyseccomp.Arch, machine.upper()), name)
            assert numbers.get(name) == (number if number >= 0 else None), name


def test_a_program_can_run_as_soon_as_it_is_written(box):
    works(box, "for n in {1..50}; do cp /bin/true $n; ./$n; done")


def test_a_fifo_that_nobody_opens_holds_up_nothing_else(guarded):
    script = "mkfifo a b c; cat a & echo x > b & echo ok > c & cat c; touch made; kill %1 %2"
    assert works(guarded, script) == "ok"


def test_a_signal_interrupts_the_wait_for_a_fifo(box, workspace):
    os.mkfifo(workspace / "fifo")
    code = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: exit(print("interrupted")))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        os.open("fifo", os.O_WRONLY)
    """
    assert works(box, python(code)) == "interrupted"


def test_a_storm_of_signals_makes_no_call_happen_twice(box):
    code = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for _ in range(1000):
            os.mkdir("d"), os.rmdir("d")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    works(box, python(code))


def test_a_port_is_free_again_once_its_socket_is_closed(box):
    code = """
        import socket
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = probe.getsockname()
        socket.socket().bind(address)
    """
    works(box, python(code))


def test_a_socket_keeps_its_options_and_can_connect_in_a_child(box):
    code = """
        import os, socket, time
        server, client = socket.create_server(("127.0.0.1", 0)), socket.socket()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if os.fork() == 0:
            time.sleep(0.15)  # past the broker's first sweep
            client.connect(server.getsockname())
            client.send(b"%d" % client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
            os._exit(0)
        client.close()
        print(server.accept()[0].makefile().read())
    """
    assert works(box, python(code)) == "1"


def test_a_command_can_stop_a_server_from_before_a_grant(box, outside):
    from policies.permissions import Grant

    server = box.spawn("echo $$ ready; exec sleep 300")
    pid = int(read_until(server, b"ready").split()[0])
    works(box, f"kill {pid}", grants=[Grant("write", str(outside))])
    assert server.wait() == -signal.SIGTERM


def test_a_file_that_the_host_adds_beside_a_hidden_one_is_readable(sandbox, home):
    box = sandbox(read="all")
    works(box, "true")
    (home / "notes").write_text("ok")
    assert works(box, "ls ~ | grep -q notes; cat ~/notes") == "ok"


def test_a_writable_folder_that_the_host_makes_anew_stays_writable(sandbox, outside):
    box = sandbox(add_dirs=[outside])
    works(box, f"touch {outside}/a")
    outside.rename(outside.with_name("old")), outside.mkdir()
    works(box, f"touch {outside}/b")


def test_inotify_works_for_blocking_readers_and_for_many_instances(box):
    code = """
        import ctypes, os, threading
        libc = ctypes.CDLL(None)
        fds = [libc.inotify_init1(0) for _ in range(6)]
        for fd in fds:
            libc.inotify_add_watch(fd, b".", 0x100)  # IN_CREATE
        threading.Timer(0.05, lambda: open("made", "w").close()).start()
        print(sum(b"made" in os.read(fd, 4096) for fd in fds))
    """
    assert works(box, python(code)) == "6"
