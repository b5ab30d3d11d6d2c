"""The reader of a push's first lines, held against git's own."""

import io
import subprocess
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies import PolicyError, remotes
from sandbox.remotes import ref_updates
from sandbox.remotes.ref_updates import FLUSH, Update, effects, packet, read_push
from tests.conformance.steps import host

A, B, ZERO = "a" * 40, "b" * 40, "0" * 40


def read(data):
    stream = io.BytesIO(data)

    def exactly(count):
        if len(taken := stream.read(count)) < count:
            raise EOFError
        return taken

    return read_push(exactly)


def lines(*texts):
    return b"".join(packet(text.encode()) for text in texts) + FLUSH


GOOD = lines(
    f"shallow {A}\n", f"{A} {B} refs/heads/x\0 report-status push-options", f"{A} {ZERO} refs/tags/é"
)
GOOD += lines("ci.skip")


def test_it_reads_updates_and_options_and_stops_at_the_pack():
    push = read(GOOD + b"PACK")
    assert push.updates == (Update(A, B, "refs/heads/x"), Update(A, ZERO, "refs/tags/é"))
    assert (push.options, push.head) == (("ci.skip",), GOOD)


@pytest.mark.parametrize(
    "data",
    [
        lines("push-cert\0report-status"),
        lines(f"{A} {B} HEAD"),
        lines(f"{A} {B} refs/heads/x/../main"),
        lines(f"{A} {B} refs/heads/*"),
        lines(f"{A} {B} refs/heads/x\n{A} {B} refs/heads/main"),
        lines(f"{A} {B} refs/heads/x\0a\n{A} {B} refs/heads/main"),
        lines(f"{A} {B} refs/heads/x", f"{A} {B} refs/heads/y\0push-options"),
        lines(f"{A} {B} refs/heads/\u202eniam"),
        lines(f"{A} {'0' * 64} refs/heads/x"),
        lines(f"{A.upper()} {B} refs/heads/x"),
        lines(*[f"{A} {B} refs/heads/x"] * (ref_updates.MAX_LINES + 1)),
        *(length + GOOD for length in (b"0001", b"0002", b"0004", b"+005", b"0x05", b"ffff")),
    ],
    ids=lambda _: "",
)
def test_it_refuses_what_a_server_might_read_otherwise(data):
    with pytest.raises(PolicyError):
        read(data)


edits = st.tuples(st.integers(0, len(GOOD)), st.integers(0, 3), st.binary(max_size=3))


@settings(max_examples=400)
@given(st.lists(edits, max_size=3))
def test_whatever_passes_was_read_whole(changes):
    data = GOOD
    for at, removed, added in changes:
        data = data[:at] + added + data[at + removed :]
    try:
        push = read(data)
    except (PolicyError, EOFError):
        return
    assert data.startswith(push.head) and read(push.head) == push
    seen, at = [], 0  # as receive-pack does it
    while size := int(push.head[at : at + 4], 16):
        line, at = push.head[at + 4 : at + size].removesuffix(b"\n").partition(b"\0")[0], at + size
        seen += [] if line.startswith(b"shallow ") else [tuple(line.decode().split(" "))]
    assert seen == list(push.updates)


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"a/.@{-é *", ".lock", "\n"]), max_size=5).map("".join))
def test_git_takes_each_name_that_we_do(name):
    if remotes.is_ref(ref := f"refs/heads/{name}"):
        assert subprocess.run(["git", "check-ref-format", ref]).returncode == 0


def test_only_a_checked_chain_of_commits_makes_an_update_unforced(workspace):
    commit = "git commit -q --allow-empty -m"
    script = (
        f"git init -q; {commit} a; {commit} b; git switch -qc side HEAD~; {commit} c; git merge -q main -m d"
    )
    a, b, c, merged = host(f"{script}; git rev-parse main~ main side~ side", workspace).stdout.split()
    objects = workspace / ".git/objects"

    def effect(old, new, ref="refs/heads/x"):
        return effects([Update(old, new, ref)], str(objects))[0]

    assert [effect(a, b), effect(b, merged), effect(ZERO, c)] == ["update"] * 3
    assert [effect(b, a), effect(b, c), effect(a, b, "refs/tags/v")] == ["force"] * 3
    assert effect(A, c) == "force unknown"
    assert effect(a, ZERO) == "delete"
    stored = objects / c[:2] / c[2:]
    forged = zlib.decompress(stored.read_bytes()).replace(a.encode(), b.encode())
    stored.unlink()
    stored.write_bytes(zlib.compress(forged))
    assert effect(b, c) == "force"


@pytest.mark.parametrize("line", ["parent OLD", "object OLD", "tree TREE\nparent OLD"])
def test_a_commit_has_the_parents_that_git_reads_in_it(workspace, line):
    script = "git init -q; git commit -q --allow-empty -m a; git rev-parse HEAD HEAD^{tree}"
    old, tree = host(script, workspace).stdout.split()
    text = f"tree TREE\n{line}\nauthor a <a> 1 +0000\ncommitter a <a> 1 +0000\n\nb\n"
    (workspace / "commit").write_text(text.replace("OLD", old).replace("TREE", tree))
    new = host("git hash-object -t commit -w --literally commit", workspace).stdout.strip()
    forced = host(f"git merge-base --is-ancestor {old} {new}", workspace, check=False).returncode
    assert bool(forced) == (line != "parent OLD")
    found = effects([Update(old, new, "refs/heads/x")], str(workspace / ".git/objects"))
    assert found == ["force" if forced else "update"]


def test_the_lines_of_a_push_are_bounded_in_size():
    start = packet(f"{A} {B} refs/heads/x\0push-options".encode()) + FLUSH
    assert read(start + packet(b"o" * 60_000) + FLUSH).options
    with pytest.raises(PolicyError, match="in parts"):
        read(start + packet(b"o" * 60_000) * 20 + FLUSH)
