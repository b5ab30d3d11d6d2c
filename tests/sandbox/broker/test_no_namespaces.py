"""What `landlock` must deliver without the namespaces of `linux`."""

import glob
import os
import struct
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Grant
from sandbox.broker.dns import Resolver
from tests.conformance.steps import attempt, host, probe, python, refused, works
from tests.support.servers import free_port

LIBC = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
libc.shmat.restype = ctypes.c_long
def call(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
"""


def on_the_host(kind):
    with open(f"/proc/sysvipc/{kind}") as table:
        return {int(row.split()[1]) for row in list(table)[1:]}


@pytest.mark.usefixtures("one_launcher")
def test_commands_share_system_v_objects_by_key_and_none_is_left(box):
    make = """
segment = call(libc.shmget(7, 4096, 0o3600))
ctypes.memmove(call(libc.shmat(segment, None, 0)), b"hi", 2)
semaphore, queue = call(libc.semget(7, 1, 0o3600)), call(libc.msgget(7, 0o3600))
call(libc.semctl(semaphore, 0, 16, 5))
call(libc.msgsnd(queue, b"\\1" + bytes(7) + b"x", 1, 0))
print(segment, semaphore, queue)
"""
    use = """
print(ctypes.string_at(call(libc.shmat(call(libc.shmget(7, 0, 0)), None, 0)), 2))
print(libc.semctl(libc.semget(7, 0, 0), 0, 12), libc.msgrcv(libc.msgget(7, 0), bytes(16), 8, 0, 0))
"""
    made = dict(zip(("shm", "sem", "msg"), map(int, works(box, probe(LIBC + make)).split()), strict=True))
    assert works(box, probe(LIBC + use)).split() == ["b'hi'", "5", "1"]
    assert "File exists" in refused(box, probe(f"{LIBC}call(libc.shmget(7, 4096, 0o3600))")).stdout
    assert all(number in on_the_host(kind) for kind, number in made.items())
    box.close()
    assert not any(number in on_the_host(kind) for kind, number in made.items())


def test_a_segment_of_the_hosts_is_out_of_reach_by_its_id(box, stack):
    segment = int(host(probe(f"{LIBC}print(libc.shmget(0, 4096, 0o600))"), "/").stdout)
    stack.callback(host, f"ipcrm -m {segment}", "/")
    attach = probe(f"{LIBC}call(libc.shmat({segment}, None, 0))")
    refused(box, attach), refused(box, probe(f"{LIBC}call(libc.shmctl({segment}, 0, None))"))
    host(attach, "/")


def test_postgresql_starts_and_answers(box):
    programs = next(iter(glob.glob("/usr/lib/postgresql/*/bin")), None)
    if not programs or not os.geteuid():
        pytest.skip("this needs PostgreSQL, which does not run as root")
    port = free_port()
    script = f"""
        PATH={programs}:$PATH
        initdb -N -A trust data > /dev/null
        pg_ctl -s -w -D data -l log -o "-p {port} -k $TMPDIR" start
        psql -h localhost -p {port} -Atc 'select 42' postgres
    """
    assert works(box, script) == "42"


def test_udp_is_denied_with_a_grant_that_works(box):
    script = python("""
        import socket
        server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        server.bind(("127.0.0.1", 0))
        client.connect(server.getsockname())
        client.send(b"hi")
        print(server.recv(2).decode())
    """)
    (denial,) = attempt(box, script).denials
    assert (denial.grant, works(box, script, grants=[denial.grant])) == (Grant("share", "udp"), "hi")


def test_a_literal_tmp_is_denied_with_a_grant_that_works(box, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    for path, wanted in ((f"{folder}.txt", "/tmp"), (f"{folder}/out", folder)):
        script = f"""python3 -c "open('{path}', 'w')" """
        assert [denial.grant for denial in attempt(box, script).denials] == [Grant("write", wanted)]
    works(box, script, grants=[Grant("write", folder)])


def test_go_can_write_its_checksum_database(home, sandbox, monkeypatch):
    (home / "go/pkg/sumdb/sum").mkdir(parents=True)
    monkeypatch.setenv("GOPATH", str(home / "go"))
    for read in ("minimal", "all"):
        works(sandbox(read=read), 'mkdir -p "$GOPATH/pkg/sumdb/sum"; touch "$GOPATH/pkg/sumdb/sum/latest"')
    assert not list((home / "go/pkg/sumdb/sum").iterdir())


HEAD = b"id\1\0" + struct.pack("!4H", 1, 0, 0, 0)


@given(st.binary(max_size=40) | st.binary(max_size=300).map(HEAD.__add__))
def test_the_resolver_answers_any_bytes_or_ignores_them(query):
    assert Resolver().answer(query)[:2] in (b"", query[:2])


def test_the_resolver_gives_a_name_one_address_in_any_case_and_no_name_holds_a_dot():
    resolver = Resolver()
    first, second, odd = (
        resolver.answer(HEAD + name + b"\0\0\1\0\1") for name in (b"\1a\2io", b"\1A\2IO", b"\4a.io")
    )
    assert (resolver.name_of(first[-4:]), second[-4:], odd[3] & 15) == ("a.io", first[-4:], 3)
