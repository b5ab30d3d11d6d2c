"""Hooks, the edit tools and MCP servers, beside the same work without them."""

from collections.abc import Iterator
from statistics import median

from benchmarks.peers import row
from benchmarks.rig import Rig, Row, shell
from tests.support.growing_server import as_table
from tests.support.responses import call


def start_with_mcp(rig: Rig) -> Iterator[Row]:
    workspace = rig.repository()
    rounds = [
        [rig.turn("agent", workspace, [], extra=e).seconds for e in (as_table(), "")] for _ in range(11)
    ]
    known, without = map(median, zip(*rounds[1:], strict=True))
    yield row("`exec`, start to exit, with an MCP server whose tools are known", known, without, None, "none")


def hooked_steps(rig: Rig) -> Iterator[Row]:
    steps = [shell("agent", f"echo {n}") for n in range(30)]
    hook = '[[hooks]]\non = "before_tool"\ncommand = "true"'
    hooked, plain = (rig.turn("agent", rig.repository(), steps, extra=extra) for extra in (hook, ""))
    yield row("A shell step with a hook", median(hooked.steps[1:]), median(plain.steps[1:]), None, "none")


def edit_steps(rig: Rig) -> Iterator[Row]:
    workspace, times = rig.repository(), []
    for lines in (100_000, 10_000):
        (workspace / "big").write_text("".join(f"line {n};\n" for n in range(lines)))
        steps = [call("edit_file", path="big", old=f"line {n};", new="new") for n in range(5000, 5010)]
        run = rig.turn("agent", workspace, steps)
        assert all("Applied" in output for output in run.outputs), run.outputs
        times.append(median(run.steps[1:]))
    yield row("An `edit_file` step in 100,000 lines", times[0], times[1], None, "10,000 lines")


MEASURES = [start_with_mcp, hooked_steps, edit_steps]
