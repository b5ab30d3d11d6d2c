"""Ways to run a script, inside the sandbox and, as the control, outside it."""

import os
import shlex
import subprocess
import sys
import textwrap
import time

import pytest

from tests.support.needs import missing

BACKEND = os.environ.get("AGENT_TEST_BACKEND") or "auto"
PATIENCE = 100  # seconds; reached only by a failure, even under emulation
REFUSED = 13

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a Linux interface")
brokered = pytest.mark.skipif(sys.platform != "linux", reason="with no broker, protected names are refused")
sees_the_host = pytest.mark.skipif(BACKEND == "docker", reason="a container sees only what is mounted")


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=[name.replace(" ", "-") for name in table])


def python(code):
    return f"python3 -c {shlex.quote(textwrap.dedent(code))}"


def probe(code):
    """Exits REFUSED if the system says no, so that a mistake in the probe cannot pass for a denial."""
    body = textwrap.indent(textwrap.dedent(code), " ")
    return python(
        f"import os, socket, sys\ntry:\n{body}\nexcept OSError as e:\n print(e)\n sys.exit({REFUSED})"
    )


def fetch(url):
    return probe(f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())")


def host(script, cwd, check=True):
    done = subprocess.run(
        ["bash", "-ec", script], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def works(box, script, **options):
    """Every step succeeds, and nothing is called a denial."""
    result = box.run(f"set -eo pipefail\n{textwrap.dedent(script)}", text=True, timeout=PATIENCE, **options)
    assert not result.returncode, f"exit {result.returncode}\n{result.stdout}{result.stderr}{result.denials}"
    assert not result.denials, result.denials
    return result.stdout.strip()


def attempt(box, script, **options):
    result = box.run(script, text=True, timeout=PATIENCE, **options)
    assert result.returncode != 127, result.stderr
    return result


def refused(box, script, **options):
    result = attempt(box, script, **options)
    assert result.returncode == REFUSED, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def need_inside(box, *checks):
    """Each check is a program's name, or a command that succeeds if the tool is there."""
    for check in checks:
        if box.run(check if " " in check else f"command -v {check}").returncode == 0:
            continue
        if box.enforcement.backend == "docker":
            pytest.skip(f"the image lacks {check}")
        outside = host(check if " " in check else f"command -v {check}", "/", check=False)
        assert outside.returncode != 0, f"{check} works outside the sandbox only"
        missing(f"{check} is not installed")


def read_until(process, marker):
    seen, deadline = b"", time.monotonic() + PATIENCE
    while marker not in seen:
        result = process.collect(timeout=0.05)
        seen += result.stdout + (result.stderr or b"")
        assert marker in seen or (result.returncode is None and time.monotonic() < deadline), seen
    return seen


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))


def snapshot(root):
    """All that a command could change beneath `root`."""

    def state(path):
        status = path.lstat()
        names = os.listxattr(path, follow_symlinks=False) if sys.platform == "linux" else []
        data = path.read_bytes() if path.is_file() else None
        return status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, names, data

    return {path: state(path) for path in (root, *root.rglob("*"))}


def serve(box, port=0):
    """Starts a web server in the background, and returns its URL."""
    script = f"""
        import http.server, socketserver
        server = socketserver.TCPServer(("127.0.0.1", {port}), http.server.SimpleHTTPRequestHandler)
        print(server.server_address[1], "ready", flush=True)
        server.serve_forever()
    """
    return f"http://127.0.0.1:{int(read_until(box.spawn(python(script)), b'ready').split()[0])}"
