# ruff: noqa: F811
"""Every hog here stops by itself, a little past the limit."""

from tests.support.boxes import eventually, python, sh, start  # noqa: F401

HOG = "import time; held = b'x' * (%d << 20); print(flush=True); time.sleep(%d)"


def limits(denials):
    return [denial.target for denial in denials if denial.kind == "limit"]


def test_memory_counts_all_commands_and_stops_the_largest(start):
    box = start(max_memory="120M")
    small = box.spawn(python(HOG % (40, 60)))
    eventually(lambda: small.collect(0.01).stdout)
    large = box.run(python(HOG % (90, 60)), timeout=30)
    assert (large.returncode, limits(large.denials)) == (-9, ["memory"])
    assert small.wait(0) is None
    small.kill()
    assert box.run(python(HOG % (90, 0))).returncode == 0


def test_reserved_and_shared_memory_are_not_counted_against_a_command(start):
    source = """
import mmap, os, time
reserved, shared = mmap.mmap(-1, 1 << 36, mmap.MAP_PRIVATE, 0), b"x" * (40 << 20)
os.fork(); os.fork(); os.fork(); time.sleep(0.5)
"""
    assert start(max_memory="150M").run(python(source))[1:5] == (0, b"", b"", ())


def test_too_many_processes_are_a_denial_for_root_too(start):
    box = start(max_processes=20)
    script = "for n in $(seq %d); do sleep 60 & done; %s"
    assert limits(sh(box, script % (60, "wait")).denials) == ["process"]
    eventually(lambda: box.processes() == [])
    assert sh(box, script % (15, "sleep 0.3"))[1::3] == (0, ())


def test_a_background_hog_is_reported_too(start):
    box = start(max_memory="50M")
    box.run(["bash", "-c", '(sleep 0.1; exec "$@") &', "-", *python(HOG % (80, 60))])
    assert eventually(lambda: limits(box.reported)) == ["memory"]


def test_the_temp_folder_holds_no_more_than_the_memory_limit(start):
    box = start(max_memory="32M")
    assert sh(box, "head -c 20M /dev/zero > /tmp/fits").returncode == 0
    assert "No space" in sh(box, "head -c 20M /dev/zero > /dev/shm/more").stdout


def test_the_hosts_own_pid_limit_is_untouched(start):
    with open("/proc/sys/kernel/pid_max") as file:
        before = file.read()
        sh(start(max_processes=20), "true")
        file.seek(0)
        assert file.read() == before
