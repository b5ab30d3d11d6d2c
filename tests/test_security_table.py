"""Holds SECURITY.md to the code."""

import os
import re
import sys

import pytest

from policies import Permissions
from policies.protections import PROTECTIONS
from sandbox import Sandbox, SandboxError
from tests.support.driver import ROOT

TEXT = (ROOT / "SECURITY.md").read_text()
HEAD, _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in re.search(r"^\| Protection .*?\n\n", TEXT, re.DOTALL | re.MULTILINE)[0].strip().split("\n")
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def promised(column, word="yes"):
    return {row[0].strip("`") for row in ROWS if row[HEAD.index(column)] == word}


def assert_delivers(column, backend, workspace):
    lacking = PROTECTIONS.keys() - promised(column)
    with Sandbox(Permissions.workspace_write(workspace, without=lacking), backend=backend) as box:
        assert box.enforcement.protections == promised(column)
    if lacking:
        with pytest.raises(SandboxError, match=min(lacking)):
            Sandbox(Permissions.workspace_write(workspace), backend=backend).start()


def test_every_protection_has_a_row():
    assert [row[0].strip("`") for row in ROWS] == list(PROTECTIONS)


@linux_only
@pytest.mark.parametrize("abi", [1, 2, 4, 6, 9])
@pytest.mark.parametrize(
    ("column", "backend"), [("`linux`, Landlock ABI 1+", "linux"), ("`landlock`, ABI 1+", "landlock")]
)
def test_each_kernel_gets_what_the_table_says(workspace, monkeypatch, abi, column, backend):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", str(abi))
    assert_delivers(column, backend, workspace)


@linux_only
def test_a_kernel_without_landlock_gets_what_the_table_says(workspace, monkeypatch):
    monkeypatch.setenv("AGENT_LANDLOCK_ABI", "0")
    assert_delivers("`linux`, no Landlock", "linux", workspace)


@pytest.mark.skipif(not os.environ.get("AGENT_TEST_ENGINE"), reason="scripts/engine runs this")
def test_docker_gets_what_the_table_says(workspace):
    assert_delivers("`docker`", "docker", workspace)


def test_seatbelt_claims_what_the_table_says_once_its_decoys_hold(workspace):
    from sandbox.backends.seatbelt.backend import SeatbeltBackend

    backend = object.__new__(SeatbeltBackend)  # it starts only on a Mac
    backend._failures = {}
    assert PROTECTIONS.keys() - backend.missing(Permissions.workspace_write(workspace)) == promised(
        "`seatbelt`", "untested"
    )


def test_the_trusted_files_exist():
    paths = re.findall(r"`((?:agent|sandbox|policies)/[\w/.]+)`", TEXT)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
