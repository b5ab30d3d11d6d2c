"""Git and file work ends the same with and without the sandbox, while the user works beside it."""

import re

import pytest

from tests.conformance.steps import brokered
from tests.support import twin


@brokered
@pytest.mark.parametrize("seed", twin.SEEDS)
def test_work_ends_as_it_does_outside(seed, sandbox, tmp_path):
    world, steps = twin.World(tmp_path / "world"), twin.steps(seed)
    expected = [(world.play(step)[0], world.state()) for step in steps]
    world.reset()
    asked = []
    box = sandbox(
        world.workspace, allow_read=[world.root], ask_change=lambda change: not asked.append(change)
    )
    if seed % 2:
        box.spawn("sleep 1000")
    for number, (step, (codes, state)) in enumerate(zip(steps, expected, strict=True)):
        got, errors = world.play(step, box)
        story = "\n".join([*map(str, steps[: number + 1]), errors, *map(str, asked)])
        assert got == codes, story
        assert world.state() == state, story
        # A conflict is new content. So, to the sandbox, is what the user wrote and put away again meanwhile.
        assert all(re.search(r"<<<<<<<|\n\+(edited|saved|committed|pushed)", c.diff) for c in asked), story
