import subprocess
import sys

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.cli import flags, options, quick
from tests.support.driver import AGENT

WORDS = [
    "x",
    "two words",
    "",
    "-",
    "--",
    "7",
    "1.5",
    "-1",
    "read-only",
    "minimal",
    "--json=1",
    "--hide=a=b",
    "-mx",
    "-h",
]


@pytest.mark.parametrize("table", [flags.EXEC, flags.CONFINE], ids=["exec", "sandbox"])
def test_whatever_the_quick_reader_takes_typer_reads_the_same(table, monkeypatch):
    read, taken = [], []
    monkeypatch.setattr(options, "gather", lambda values: values)
    app = typer.Typer(add_completion=False)
    app.command()(options.shared(table)(lambda values: read.append(values)))
    command = typer.main.get_command(app)
    names = st.sampled_from([name for flag in table.values() for name in flag.names.split()])
    words = st.sampled_from(WORDS)

    @settings(max_examples=400)
    @given(st.lists(st.tuples(names, words) | st.tuples(names | words), max_size=4))
    def check(groups):
        arguments = [word for group in groups for word in group]
        try:
            values = quick.parse(arguments, table)
        except (LookupError, ValueError):
            return
        command.main(arguments, standalone_mode=False)
        assert {key: value for key, value in read.pop().items() if value not in (None, False)} == values
        taken.append(values)

    check()
    assert len(taken) > 50


def test_a_plain_sandbox_command_loads_nothing_heavy(workspace):
    command = [sys.executable, "-X", "importtime", *AGENT[1:], "sandbox", "-s", "read-only", "--", "true"]
    for _ in range(2):  # the first compiles the filter
        report = subprocess.run(command, cwd=workspace, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "sandbox.box" in loaded and not loaded & {"typer", "httpx", "pyseccomp", "landlock", "tree_sitter"}
