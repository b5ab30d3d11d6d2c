"""No call stalls the broker, ends it, or has it open what the policy closes."""

import os
import subprocess
import sys

import pytest

from tests.conformance.steps import attempt, host, probe, python, refused, works, write
from tests.support.needs import missing

# The link leads nowhere for the broker, which has no such descriptor, so the file seems new at first.
THROUGH_A_DESCRIPTOR = """
os.dup2(os.open({name!r}, os.O_PATH), 900)
os.symlink("/proc/self/fd/900", "link")
"""


def test_a_fifo_that_seems_new_holds_up_nothing_else(box, workspace):
    os.mkfifo(workspace / "fifo")
    code = f"""import os, threading, time{THROUGH_A_DESCRIPTOR.format(name="fifo")}
threading.Thread(target=lambda: os.write(os.open("link", os.O_WRONLY | os.O_CREAT), b"ok")).start()
time.sleep(0.1)
os.mkdir("meanwhile")
print(open("fifo").read(2))
"""
    assert box.run(python(code), text=True, timeout=10).stdout == "ok\n"


def test_a_device_that_seems_new_stays_closed(box, workspace):
    try:
        os.mknod(workspace / "device", 0o20666, os.stat("/dev/null").st_rdev)
        os.close(os.open(workspace / "device", os.O_WRONLY))
    except PermissionError:
        pytest.skip("no device can be made here")
    script = probe(THROUGH_A_DESCRIPTOR.format(name="device") + "os.open('link', os.O_WRONLY | os.O_CREAT)")
    refused(box, script)
    host(f"rm link; {script}", workspace)


def test_a_command_takes_no_lease(box, outside):
    write(outside, {"file": "data"})
    lease = probe(f"import fcntl; fcntl.fcntl(os.open('{outside}/file', 0), fcntl.F_SETLEASE, fcntl.F_RDLCK)")
    refused(box, lease)
    host(lease, outside)


def test_a_path_of_hundreds_of_git_folders_ends_no_command(box):
    code = """
        import os
        top = os.getcwd()
        os.mkdir("a"), os.chdir("a")
        for _ in range(400):
            os.mkdir(".git"), os.chdir(".git")
        os.rename(top + "/a", top + "/b")
        try:
            os.mkdir(".git")
        except OSError:
            pass
        os.mkdir(top + "/next"), print("alive")
        for _ in range(400):
            os.chdir("..")
        os.rename(top + "/b", os.environ["TMPDIR"] + "/b")
    """
    assert attempt(box, python(code)).stdout == "alive\n"


def test_a_client_that_binds_first_reaches_the_proxy(box):
    code = """
        port = int(os.environ["http_proxy"].rpartition(":")[2])
        client = socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.1", 0))
        client.send(b"\\5\\1\\0"), print(len(client.recv(2)))
    """
    assert works(box, probe(code)) == "2"


def test_a_name_that_only_folds_to_a_protected_one_is_refused(box):
    long_s = "\N{LATIN SMALL LETTER LONG S}"
    refused(
        box,
        probe(f"os.mkdir('.vscode'); __import__('shutil').copy('/etc/passwd', '.vscode/ta{long_s}ks.json')"),
    )
    works(box, f"touch .vscode/note{long_s}.json")


def in_a_new_agent(workspace, script, root, before="", wrapper=()):
    code = f"""{before}
from policies import Permissions
from sandbox import Sandbox
with Sandbox(Permissions.workspace_write({str(workspace)!r}), backend="landlock") as box:
    print(box.run({script!r}, text=True).stdout, end="")
"""
    return subprocess.check_output([*wrapper, sys.executable, "-c", code], cwd=root, text=True)


def test_a_second_proc_does_not_lead_into_the_broker(sandbox, workspace, pytestconfig):
    (workspace / "proc").mkdir()
    wrapper = ["unshare", "-Urmpf", "--mount-proc", "sh", "-ec", 'mount -t proc proc "$0"; "$@"; true']
    wrapper.append(str(workspace / "proc"))
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        missing("no /proc can be mounted here")
    script = probe("os.open('proc/self/mem', os.O_RDWR); print('opened')")
    assert "denied" in in_a_new_agent(workspace, script, pytestconfig.rootpath, wrapper=wrapper)
    assert subprocess.check_output([*wrapper, "sh", "-c", script], cwd=workspace) == b"opened\n"


def test_the_broker_works_where_process_vm_readv_is_refused(sandbox, workspace, pytestconfig):
    write(workspace, {".env": "SECRET"})
    refuse = """
import pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(1), "process_vm_readv"), rules.load()
"""
    seen = in_a_new_agent(workspace, "echo ok > a; cat a .env", pytestconfig.rootpath, refuse)
    assert seen.startswith("ok\nmasked-by-sandbox")


@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp"])
def test_a_try_at_a_temp_folder_is_a_denial_only_if_the_program_complains(box, folder):
    path = f"{folder}/agent-test-{os.urandom(8).hex()}"
    works(box, f"! mkdir {path} 2> /dev/null")
    assert [denial.grant.target for denial in attempt(box, f"mkdir {path}").denials] == [folder]
    assert not os.path.exists(path)


def test_only_the_probe_of_configure_is_no_denial_in_a_library_folder(box, outside):
    (outside / "lib").mkdir()
    works(box, f"! mkdir {outside}/lib/cf123 2> /dev/null")
    assert attempt(box, f"mkdir {outside}/lib/other 2> /dev/null").denials
    assert not os.listdir(outside / "lib")


def test_the_c_library_makes_its_unnamed_file_in_the_private_temp_folder(box):
    code = """
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.tmpfile.restype = ctypes.c_void_p
        stream = libc.tmpfile()
        assert stream
        print(os.readlink(f"/proc/self/fd/{libc.fileno(ctypes.c_void_p(stream))}"))
    """
    assert works(box, python(code)).startswith(box.enforcement.temp + "/")
