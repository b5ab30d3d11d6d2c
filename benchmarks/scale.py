"""What has no peer, at a usual size and at ten times that."""

import os
import pty
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from benchmarks.rig import Rig, Row, medians, ms, timed
from policies import Permissions
from sandbox import Sandbox
from tests.support.driver import envelope
from tests.support.growing_server import GROWING, as_table
from tests.support.responses import Reply, ResponsesServer, call, patch, say
from tests.support.servers import Server

HEADER = "| Work | Usual | Ten times that |"


def sized(work: str, usual: int, measure: Callable[[int], float | str]) -> Row:
    results = [(size, measure(size)) for size in (usual, usual * 10)]
    return [work, *(f"{size:,}: {ms(took) if isinstance(took, float) else took}" for size, took in results)]


def shell(script: str) -> dict[str, object]:
    return call("shell", command=script)


def step(rig: Rig, workspace: Path, steps: list[dict[str, object]], expected: str, extra: str = "") -> float:
    run = rig.turn("agent", workspace, steps, extra=extra)
    assert all(expected in output for output in run.outputs), run.outputs[0]
    return median(run.steps[1:])


def start(rig: Rig, workspace: Path, *flags: str, extra: str = "") -> float:
    return median(rig.turn("agent", workspace, [], *flags, extra=extra).seconds for _ in range(7))


def interactive_start(rig: Rig) -> Iterator[Row]:
    def until_prompt(workspace: Path) -> float:
        ours, theirs = pty.openpty()
        began = time.perf_counter()
        with subprocess.Popen(
            [rig.programs["agent"]], cwd=workspace, stdin=theirs, stdout=theirs, stderr=theirs
        ) as process:
            screen = b""
            while b"/help" not in screen or b"\x1b[?2004h" not in screen:  # the header, and input switched on
                screen += os.read(ours, 65536)
            took = time.perf_counter() - began
            process.terminate()
        os.close(ours), os.close(theirs)
        return took

    def measure(files: int) -> float:
        workspace = rig.repository(files)
        rig.configure("agent", "http://127.0.0.1:9/v1")
        return median(until_prompt(workspace) for _ in range(7))

    yield sized("Interactive start, by files in the workspace", 5000, measure)


def resume(rig: Rig) -> Iterator[Row]:
    def measure(items: int) -> str:
        workspace = rig.repository()
        fresh = start(rig, workspace)
        note = [{"step": "a step of the plan " * 10, "status": "pending"}]
        steps = [
            [shell("seq 100"), *(call("update_plan", plan=note) for _ in range(24))]
            for _ in range(items // 50)
        ]
        rig.turn("agent", workspace, steps)
        took = start(rig, workspace, "--resume", "last")
        return f"{ms(took)}, {took / fresh:.2f}x a fresh start"

    yield sized("`exec --resume`, by items in the thread", 500, measure)


def first_turn(rig: Rig) -> Iterator[Row]:
    rows: list[Row] = [["A first turn that edits one file, by files"], ["`agent sandbox -- true`, by files"]]
    for files in 50_000, 500_000:
        workspace, program = rig.repository(files, empty=True), rig.programs["agent"]
        time.sleep(2)  # git reads files as young as its index again
        rig.run(["git", "status"], workspace)

        def turn() -> None:
            shutil.rmtree(rig.home / ".agent/journal", ignore_errors=True)
            rig.turn("agent", workspace, [shell("echo 1 >> p0/m0/f0.py")])

        took, status = medians(5, turn, lambda: rig.run(["git", "status"], workspace))
        stored = sum(path.lstat().st_blocks * 512 for path in (rig.home / ".agent/journal").rglob("*"))
        rows[0].append(f"{files:,}: {ms(took)}, {took / status:.1f}x `git status`; stores {stored >> 10} KiB")
        (true,) = medians(3, lambda: rig.run([program, "sandbox", "--", "true"], workspace))
        rows[1].append(f"{files:,}: {ms(true)}")
        shutil.rmtree(workspace)
    yield from rows


def undo(rig: Rig) -> Iterator[Row]:
    """In a workspace of 50,000 files throughout."""
    workspace, program = rig.repository(50_000), rig.programs["agent"]
    commands = {"`agent diff`": ["diff"], "`agent undo`": ["undo"], "`agent undo --redo`": ["undo", "--redo"]}
    rows: list[Row] = [
        [f"{work}, by changed files"] for work in (*commands, "Undo, where each is a conflict")
    ]
    for files in 100, 50_000:
        edit = f"git ls-files | head -{files} | xargs sed -i 's/$/ + 1/'"
        rig.run([program, "sandbox", "--", edit], workspace)
        times = [timed(lambda: rig.run([program, *words], workspace)) for words in commands.values()]
        rig.run(["sh", "-c", edit], workspace)
        times.append(timed(lambda: rig.run([program, "undo", "--overwrite"], workspace)))
        assert not rig.run(["git", "status", "--short"], workspace)
        for row, took in zip(rows, times, strict=True):
            row.append(f"{files:,}: {ms(took)}")
    yield from rows

    def measure(edits: int) -> float:
        (workspace / "long").write_text("".join(f"line {number}\n" for number in range(10 * edits)))
        rig.run([program, "sandbox", "--", "sed -i 's/5$/five/' long"], workspace)
        return medians(3, lambda: rig.run([program, "diff"], workspace))[0]

    yield sized("`agent diff`, by edits in one file", 1000, measure)


def warm_run(rig: Rig) -> Iterator[Row]:
    def measure(files: int) -> str:
        workspace = rig.folder()
        for folder in range(files // 50):
            (workspace / f"p{folder // 50}/m{folder}").mkdir(parents=True)
            for name in range(50):
                (workspace / f"p{folder // 50}/m{folder}/{name}").touch()
        with Sandbox(Permissions.workspace_write(workspace)) as box:
            ours, bare = medians(
                300,
                lambda: box.run(["true"], check=True),
                lambda: subprocess.run(["true"], capture_output=True),
            )
        return f"{ms(ours)}, {ours / bare:.1f}x `subprocess.run`"

    yield sized("Warm `Sandbox.run`, by files", 20_000, measure)


def large_patch(rig: Rig) -> Iterator[Row]:
    def measure(lines: int) -> float:
        workspace, steps = rig.repository(), []
        for name in range(5):
            (workspace / f"big{name}").write_text("".join(f"line {n} of the file\n" for n in range(lines)))
            chunks = [
                f"@@\n line {n} of the file\n-line {n + 1} of the file\n+changed" for n in range(0, lines, 50)
            ]
            steps.append(patch(envelope(f"*** Update File: big{name}", *chunks)))
        return step(rig, workspace, steps, "Applied")

    yield sized("A patch step with a chunk every 50 lines, by lines", 10_000, measure)


def decisions(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()

    def long_script(commands: int) -> float:
        scripts = [
            "exit 0\n" + "".join(f"grep -n x{k} f{n}.py | sort > out{n}\n" for n in range(commands // 2))
            for k in range(7)
        ]
        return step(rig, workspace, [*map(shell, scripts)], "Exit code: 0")

    def many_rules(count: int) -> str:
        rules = "".join(
            f'[[rules]]\npattern = ["tool{n}", "push"]\ndecision = "deny"\n' for n in range(count)
        )
        took = step(rig, workspace, [shell("git --version") for _ in range(20)], "git version", rules)
        return f"step {ms(took)}, start {ms(start(rig, workspace, extra=rules))}"

    yield sized("A shell step, by commands in the script", 200, long_script)
    yield sized("By rules", 100, many_rules)


def skills(rig: Rig) -> Iterator[Row]:
    def measure(count: int) -> float:
        workspace = rig.repository()
        for n in range(count):
            (folder := workspace / f".agents/skills/s{n}").mkdir(parents=True)
            (folder / "SKILL.md").write_text(
                f"---\nname: s{n}\ndescription: {'Does a thing. ' * 10}\n---\n" + "body\n" * 200
            )
        return start(rig, workspace)

    yield sized("`exec`, by skills", 20, measure)


def mcp_tools(rig: Rig) -> Iterator[Row]:
    def measure(count: int) -> str:
        source = GROWING.replace('["grow"]', f'[f"t{{n}}" for n in range({count})]').replace(
            "send(method", "dict(method"
        )
        table = as_table(source)
        workspace = rig.repository()
        took = step(rig, workspace, [call("mcp__s__t1") for _ in range(20)], "grown", table)
        return f"call {ms(took)}, start {ms(start(rig, workspace, extra=table))}"

    yield sized("By MCP tools", 20, measure)


def proxy(rig: Rig) -> Iterator[Row]:
    everyone: list[threading.Barrier] = []

    def serve(connection: object) -> None:
        megabytes = int(connection.recv(4096).split()[1][1:])
        if not megabytes:
            everyone[-1].wait(20)  # so that all are open at once
        connection.sendall(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % (megabytes << 20)
        )
        for _ in range(megabytes):
            connection.sendall(bytes(1 << 20))

    with (
        Server(serve) as far,
        Sandbox(Permissions.workspace_write(rig.folder(), allow_hosts=[far.address])) as box,
    ):

        def download(megabytes: int) -> str:
            box.run(["curl", "-sfo", "/dev/null", f"{far.url}/1"], check=True)
            before = psutil.Process().memory_info().rss
            took = timed(lambda: box.run(["curl", "-sfo", "/dev/null", f"{far.url}/{megabytes}"], check=True))
            return f"{ms(took)}, memory {(psutil.Process().memory_info().rss - before) / 1e6:+.1f} MB"

        def crowd(count: int) -> float:
            everyone.append(threading.Barrier(count))
            flags = ["-sf", "--parallel", "--parallel-immediate", "--parallel-max", str(count)]
            return timed(lambda: box.run(["curl", *flags, *[f"{far.url}/0"] * count], check=True))

        yield sized("A download through the proxy, by MiB", 103, download)
        yield sized("Connections through the proxy at once", 20, crowd)


def backends(rig: Rig) -> Iterator[Row]:
    for backend in ["linux", "landlock", *["docker"] * ("DOCKER_HOST" in os.environ)]:

        def measure(files: int, backend: str = backend) -> str:
            workspace = rig.repository(files)
            command = [rig.programs["agent"], "sandbox", "--backend", backend, "--", "true"]
            (true,) = medians(5, lambda: rig.run(command, workspace))
            work = "cp -r p0 copy && grep -rc value copy >/dev/null && rm -r copy"
            with Sandbox(Permissions.workspace_write(workspace), backend=backend) as box:
                inside, bare = medians(
                    7, lambda: box.run(work, check=True), lambda: rig.run(["bash", "-c", work], workspace)
                )
            return f"start {ms(true)}, work {inside / bare:.1f}x unconfined"

        yield sized(f"`{backend}`: copy, search and delete, by files", 250, measure)


def crowd(rig: Rig) -> Iterator[Row]:
    rig.configure("agent", "http://127.0.0.1:9/v1")

    def work(workspace: Path) -> None:
        steps = [*(Reply([shell(f"echo {n} > out")]) for n in range(10)), say("done")]
        with ResponsesServer(steps) as server:
            rig.run(
                [rig.programs["agent"], "exec", "-s", "workspace-write", "--base-url", server.url, "work"],
                workspace,
            )

    cells, template = [], rig.repository()
    for count in 3, 32:
        workspaces = [shutil.copytree(template, rig.folder() / "w") for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            cells.append(f"{count}: {ms(timed(lambda: list(pool.map(work, workspaces))))}")
    yield ["Agents at once on one home, 10 steps each", *cells]


def markdown(rig: Rig) -> Iterator[Row]:
    from agent.frontends.terminal.markdown import MarkdownStream

    def measure(words: int) -> float:
        section = (
            "## A heading\n\n"
            + "Some **bold** words with `code` in them. " * 10
            + "\n\n- a point\n\n```python\nx = f(1)\n```\n\n"
        )
        pieces = [word + " " for word in (section * (words // len(section.split()))).split(" ")]

        def render() -> None:
            stream = MarkdownStream()
            for number, piece in enumerate(pieces):
                stream.feed(piece, 100)
                if number % 10 == 0:
                    stream.preview(100)
            stream.finish(100)

        return medians(3, render)[0]

    yield sized("Rendering a streamed answer, by words", 2000, measure)


MEASURES = [
    interactive_start,
    resume,
    first_turn,
    undo,
    warm_run,
    large_patch,
    decisions,
    skills,
    mcp_tools,
    proxy,
    backends,
    crowd,
    markdown,
]
