"""The same steps on each wire."""

from collections.abc import Iterator
from statistics import median

from benchmarks.peers import echoes, row
from benchmarks.rig import Rig, Row
from tests.support.wires import ROUTES

ROUNDS = 5


def wire_steps(rig: Rig) -> Iterator[Row]:
    codex = rig.turn("codex", rig.repository(), [])
    # The wires take turns, so that a slow spell of the machine falls on all.
    rounds = [
        {wire: rig.turn("agent", rig.repository(), echoes("agent", 205), wire=wire) for wire in ROUTES}
        for _ in range(ROUNDS)
    ]
    assert all("step-1204" in run.outputs[-1] for runs in rounds for run in runs.values())
    for wire in "chat", "messages":
        for work, span in ("A shell step", slice(1, 40)), ("Step 200", slice(185, None)):
            ours, base = (
                median(s for runs in rounds for s in runs[w].steps[span]) for w in (wire, "responses")
            )
            yield row(f"{work} on `{wire}`", ours, base, 1, "`responses`")
        size = rounds[0][wire].first_request
        yield row(
            f"First request on `{wire}`", size, codex.first_request, 0.2, unit=lambda n: f"{n / 1e3:.1f} kB"
        )
