import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandbox.git import gitconfig

PIECES = [
    *("[core]", "[a.B]", '[a "b\\"c"]', '[a.b "c"]', "\nname = ", "\npager=", "x", "=", " ", "\t", '"', "\\"),
    *("\\\n", "\n", "\r\n", "\r", "#", ";", "\\n", "[", "]", "\v", "\u2028", "é"),
]


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=8).map(lambda parts: "[s]\nk = " + "".join(parts)))
def test_what_we_read_whole_is_what_git_reads(text):
    ours, whole = gitconfig.parse(text.encode())
    assert gitconfig.parse(gitconfig.render(ours)) == (ours, True)
    git = subprocess.run(["git", "config", "-zlf-"], input=text.encode(), capture_output=True)
    if whole and git.returncode == 0:
        # Gits differ in how they keep blanks within a value.
        theirs = [os.fsdecode(entry).split() for entry in git.stdout.split(b"\0")[:-1]]
        names = [".".join(part for part in setting[:3] if part is not None) for setting in ours]
        assert [f"{name} {s.value or ''}".split() for name, s in zip(names, ours, strict=True)] == theirs
    assert whole or git.returncode != 0


@pytest.mark.parametrize(
    ("text", "inert"),
    [
        ('\ufeff[remote "origin"]\r\n\turl = git@example.com:a/b.git\r\n', True),
        ("[core] hooksPath = /dev/null", True),
        ('[submodule "a"] update = rebase', True),
        ("[CORE] Pager = x", False),
        ('[remote "origin"] url = ext::sh', False),
        ('[remote "origin"] url = helper://x', False),
        ('[remote "origin"] uploadpack = x', False),
        ('[submodule "a"] update = !x', False),
        ('[filter "user"] name = x', False),
        ("[unheard] of = 1", False),
    ],
)
def test_only_listed_settings_are_inert(text, inert):
    (setting,), whole = gitconfig.parse(text.encode())
    assert whole and gitconfig.is_inert(setting) == inert
