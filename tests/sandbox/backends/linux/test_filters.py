# ruff: noqa: F811
import errno
import json
import sys

import pytest

from sandbox.common import cache
from sandbox.kernel import landlock, syscalls
from sandbox.kernel.abi import abi_cap
from tests.support.boxes import box, python, start  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux only")

SOCKETS = """
import json, socket
def attempt(*kind):
    try:
        socket.socket(*kind).close()
    except OSError as error:
        return error.errno
print(json.dumps([attempt(*kind) for kind in %r]))
"""


def test_only_ordinary_sockets_can_be_made(box):
    kinds = {
        (1, 5, 0): None,
        (2, 1, 6): None,
        (2, 2, 0): None,
        (16, 3, 0): None,
        (2, 1, 262): errno.EPROTONOSUPPORT,  # MPTCP
        (2, 5, 0): errno.EPERM,  # SCTP
        (16, 3, 12): errno.EPROTONOSUPPORT,  # netfilter
        (38, 5, 0): errno.EAFNOSUPPORT,  # the kernel's ciphers
        (40, 1, 0): errno.EAFNOSUPPORT,  # vsock
    }
    assert json.loads(box.run(python(SOCKETS % list(kinds))).stdout) == list(kinds.values())


def test_our_system_call_numbers_are_libseccomps_on_both_processors():
    import pyseccomp

    for name, numbers in syscalls._NUMBERS.items():
        arches = pyseccomp.Arch.X86_64, pyseccomp.Arch.AARCH64
        assert tuple(pyseccomp.resolve_syscall(arch, name) for arch in arches) == numbers, name


def test_our_rights_by_abi_are_the_landlock_packages():
    from landlock import FSAccess

    assert landlock.known(5)[0] == sum(FSAccess)
    assert landlock.known(1)[0] == sum(FSAccess) - (FSAccess.REFER | FSAccess.TRUNCATE | FSAccess.IOCTL_DEV)


def test_the_abi_cap_only_lowers(monkeypatch):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "999")
    assert landlock.kernel_abi(abi_cap()) == landlock.kernel_abi()
    assert landlock.kernel_abi(0) == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data.replace(b"good", b"evil"), lambda _: b""]
)
def test_a_damaged_cache_is_compiled_again(tmp_path, monkeypatch, damage):
    def load(result):
        monkeypatch.setattr(cache, "_known", {})
        return cache.cached("source", str(tmp_path), lambda: result)

    assert load(b"good") == load(b"unused") == b"good"
    (path,) = (tmp_path / "compiled").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert load(b"again") == b"again"
