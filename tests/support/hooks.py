"""A config with a hook of each kind, and a model that each of them objects to."""

from tests.support.responses import call, say

OBJECTIONS = ("Not that", "Too long", "Run the tests")  # which the commands, that are shown too, do not spell
EACH_KIND = """
[[hooks]]
on = "before_tool"
command = "if grep -q forbidden; then echo Not 'that' >&2; exit 2; fi"
[[hooks]]
on = "after_edit"
command = "echo Too 'long' >&2; exit 2"
[[hooks]]
on = "turn_end"
command = "test -e tested || { echo Run 'the tests' >&2; exit 2; }"
"""
HOOKED_STEPS = [
    call("shell", command="touch forbidden"),
    call("shell", command="touch forbidden.too"),
    call("write_file", path="f", content="a\n"),
    say("Early"),
    call("shell", command="touch tested"),
    say("All done"),
]
