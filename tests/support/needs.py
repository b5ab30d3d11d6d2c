"""Skips a test whose program is missing, unless AGENT_TEST_STRICT says that all must be there."""

import os
import shutil

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("AGENT_TEST_STRICT") == "1" else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or missing(f"{program} is not installed")
