"""What a credential costs, beside a sandbox that merely allows the same host."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen

import psutil

from benchmarks.rig import Rig, Row, medians, ms
from policies import Permissions
from sandbox import Sandbox
from tests.support.tls import TOKEN, Service

_MEGABYTE = os.urandom(1 << 20)


def _large(request) -> None:
    megabytes = int(request.path.partition("?")[2])
    request.answer(200, b"", {"Content-Length": megabytes << 20})
    for _ in range(megabytes):
        request.wfile.write(_MEGABYTE)


def credentials(rig: Rig) -> Iterator[Row]:
    workspace, authority = rig.folder(), rig.folder() / "ca.pem"
    serve = [sys.executable, "-m", __name__, str(authority)]
    with Popen(serve, cwd=Path(__file__).parents[1], stdin=PIPE, stdout=PIPE, text=True) as server:
        address = server.stdout.readline().strip()
        shutil.copy(authority, workspace)
        os.environ.update(SSL_CERT_FILE=str(authority), TOKEN=TOKEN)
        blind = Sandbox(Permissions.workspace_write(workspace, allow_hosts=[address]))
        opened = Sandbox(Permissions.workspace_write(workspace, credentials=[f"TOKEN={address}"]))

        def compare(path: str) -> str:
            curl = f'curl -sf -H "Authorization: Bearer $TOKEN" "https://{address}{path}" >/dev/null'
            before = psutil.Process().memory_info().rss
            ours, plain = medians(
                3,
                lambda: opened.run(curl, check=True),
                lambda: blind.run(curl, check=True, env={"CURL_CA_BUNDLE": "ca.pem"}),
            )
            grown = (psutil.Process().memory_info().rss - before) / 1e6
            return f"{ms(ours)}, {ours / plain:.1f}x a tunnel, memory {grown:+.0f} MB"

        def start(*flags: str) -> None:
            rig.run([rig.programs["agent"], "sandbox", *flags, "--", "true"], workspace)

        try:
            with blind, opened:
                compare("/")
                yield [
                    "A download with a credential: 103 and 1,030 MiB",
                    *map(compare, ("/large?103", "/large?1030")),
                ]
                yield [
                    "Requests with a credential: 100 and 1,000",
                    *map(compare, ("/?[1-100]", "/?[1-1000]")),
                ]
            without, with_one = medians(9, start, lambda: start("--credential", f"TOKEN={address}"))
            yield ["`agent sandbox -- true`: with no credential, and with one", ms(without), ms(with_one)]
        finally:
            del os.environ["SSL_CERT_FILE"], os.environ["TOKEN"]


if __name__ == "__main__":  # in a process of its own, so that it does not share the proxy's interpreter lock
    with Service() as far:
        far.pages["/large"], far.public = _large, {"/", "/large"}
        Path(sys.argv[1]).write_bytes(far.authority)
        print(far.address, flush=True)
        sys.stdin.read()
