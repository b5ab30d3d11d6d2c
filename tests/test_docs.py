"""Runs every `sh` block in the manual, in a git workspace with a scripted model, and follows every link."""

import itertools
import os
import re
import shlex
import subprocess

import pytest

from tests.support.driver import AGENT, ROOT
from tests.support.responses import ResponsesServer, call, say

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCKS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
    if not re.match(r"(scripts|benchmarks)/", block)  # .ci/run runs those, which need the package index
]


def model(request):
    done = request["input"][-1]["type"] == "function_call_output"
    return say("done") if done else call("shell", command="date +%N >> greeting.txt")


@pytest.mark.parametrize("block", BLOCKS)
def test_the_commands_in_the_manual_work(block, workspace, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/agent").write_text(f'#!/bin/sh\nexec {shlex.join(AGENT)} "$@"\n')
    (tmp_path / "bin/agent").chmod(0o755)
    start = "git init -q; echo hello > README.md; git add -A; git commit -qm start\n"
    with ResponsesServer(itertools.repeat(model)) as server:
        environment = os.environ | {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            "OPENAI_BASE_URL": server.url,
        }
        environment.pop("GITHUB_STEP_SUMMARY", None)
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", start + block],
            cwd=workspace,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
