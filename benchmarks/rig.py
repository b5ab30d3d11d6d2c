"""Runs either agent on a scripted turn, with default settings, and reads the server's clock."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support.responses import Reply, call, say
from tests.support.wires import WiresServer, outputs

# Both agents read these keys. Codex is told not to look for updates or report.
_CONFIG = """model = "gpt-5.5"
model_provider = "bench"
{extra}
[model_providers.bench]
name = "bench"
base_url = "{url}"
"""
_QUIET_CODEX = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false"
_MAKERS = {
    "responses": ("openai", "gpt-5.5"),
    "chat": ("openrouter", "anthropic/claude-sonnet-5.6"),
    "messages": ("anthropic", "claude-sonnet-5-6"),
}
Row = list[str]


class Run(NamedTuple):
    seconds: float
    steps: list[float]  # from each response sent to the next request received
    first_request: int  # bytes
    memory: list[tuple[int, int]]  # of each process, in bytes: its peak resident size, and its PSS at the end
    outputs: list[str]


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(repeats: int, *works: Callable[[], object]) -> list[float]:
    """The works take turns, so that a slow spell of the machine falls on all. The first round warms up."""
    rounds = [[timed(work) for work in works] for _ in range(repeats + 1)][1:]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.002 else 1 if seconds < 0.1 else 0}f} ms"


class Rig:
    def __init__(self, scratch: Path, codex: str) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        self.scratch = scratch
        self.programs = {"agent": str(Path(sys.executable).with_name("agent")), "codex": codex}
        self.home = self.folder()
        kept = {
            name: os.environ[name] for name in ("DOCKER_HOST", "AGENT_CONTAINER_ENGINE") if name in os.environ
        }
        os.environ.clear()
        os.environ.update(
            kept, PATH="/usr/local/bin:/usr/bin:/bin", LANG="C.UTF-8", TERM="xterm", SHELL="/bin/bash"
        )
        os.environ["HOME"] = str(self.home)
        for name in self.programs:
            (self.home / f".{name}").mkdir(mode=0o700)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def repository(self, files: int = 100, *, empty: bool = False) -> Path:
        """A committed tree with 50 files a folder."""
        root = self.folder()
        for number in range(files):
            path = root / f"p{number // 2500}" / f"m{number // 50}" / f"f{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("" if empty else f"value = {number}\n" * 20)
        git = "git -c user.name=Bench -c user.email=bench@example.com -c gc.auto=0"
        self.run(
            ["sh", "-c", f"{git} init -q && {git} add -A && {git} commit -qm start && {git} gc -q"], root
        )
        return root

    def run(self, command: list[str], cwd: Path) -> str:
        done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} exited {done.returncode}: {done.stderr[-2000:]}")
        return done.stdout

    def configure(self, who: str, url: str, extra: str = "", wire: str = "responses") -> None:
        config = _CONFIG.format(url=url, extra=_QUIET_CODEX if who == "codex" else extra)
        if who == "agent":
            dialect, model = _MAKERS[wire]
            config = config.replace("gpt-5.5", model) + f'dialect = "{dialect}"\n'
        (self.home / f".{who}/config.toml").write_text(config)

    def turn(
        self,
        who: str,
        workspace: Path,
        steps: Iterable[Any],
        *flags: str,
        extra: str = "",
        memory: bool = False,
        wire: str = "responses",
    ) -> Run:
        sizes: list[tuple[int, int]] = []

        def finish(request: object) -> object:
            sizes.extend(map(_memory, psutil.Process().children(recursive=True)))
            return say("done")

        # Fixed token counts, so that neither agent compacts.
        replies = (Reply(step if isinstance(step, list) else [step], 1000) for step in steps)
        with WiresServer(
            itertools.chain(replies, [finish if memory else Reply([say("done")], 1000)])
        ) as server:
            self.configure(who, server.url, extra, wire)
            command = [self.programs[who], "exec", "--json", "--sandbox", "workspace-write", *flags, "work"]
            seconds = timed(lambda: self.run(command, workspace))
        gaps = [later.arrived - earlier.sent for earlier, later in itertools.pairwise(server.times)]
        return Run(seconds, gaps, len(server.raw[0]), sizes, outputs(json.loads(server.raw[-1])))


def shell(who: str, script: str) -> dict[str, Any]:
    return call("shell", command=script) if who == "agent" else call("exec_command", cmd=script)


def _memory(process: psutil.Process) -> tuple[int, int]:
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024, process.memory_full_info().pss
    except (OSError, IndexError, psutil.Error):  # it has exited
        return 0, 0
