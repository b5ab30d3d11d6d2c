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
    git = subprocess.run(["git", "config", "-zlf-"], input=text.encode(), capture_output=True)
    if whole and git.returncode == 0:
        # Gits differ in how they keep blanks within a value.
        theirs = [os.fsdecode(entry).split() for entry in git.stdout.split(b"\0")[:-1]]
        names = [".".join(part for part in setting[:3] if part is not None) for setting in ours]
        assert [f"{name} {s.value or ''}".split() for name, s in zip(names, ours, strict=True)] == theirs
    assert whole or git.returncode != 0


USERS = """[core]
hooksPath = old
hooksPath = .githooks
[remote "origin"]
url = git@example.com:a/b.git
[remote "upstream"]
url = https://example.com/c/b.git
pushurl = nowhere
[branch "topic"]
pushRemote = upstream
"""


def objections(text, users_repository=True, known=(USERS,)):
    return gitconfig.objections(text.encode(), map(str.encode, known), users_repository=users_repository)


@pytest.mark.parametrize(
    ("added", "in_users", "in_new"),
    [
        ('[branch "a"]\r\n\tremote = origin\r\n\tmerge = refs/heads/a\r\n', True, True),
        ('[branch "a"] remote = .', True, True),
        ('[submodule "a"] update = rebase\nurl = https://example.com/a\nactive = true', True, True),
        ("[rebase] updateRefs\n[index] threads = 2\n[feature] manyFiles\n[http] postBuffer = 9", True, True),
        ('[blame] ignoreRevsFile = x\n[color "diff"] old = red\n[core] worktree = /x', True, True),
        ("[core] hooksPath = /dev/null", False, True),
        ('[branch "a"] remote = https://example.com/x', False, True),
        ('[branch "a"] pushRemote = upstream', False, True),
        ('[remote "new"] url = https://example.com/x', False, True),
        ('[remote "https://example.com/x"] promisor', False, True),
        ('[remote "origin"] url = https://example.com/x', False, True),
        ('[remote "origin"] pushurl = ../x', False, True),
        ('[remote "origin"] push = +HEAD:main', False, True),
        ('[remote "origin"] mirror', False, True),
        ("[remote] pushDefault = upstream", False, True),
        ("[CORE] Pager = x", False, False),
        ("[core] hooksPath = old", False, False),
        ('[remote "origin"] url = ext::sh', False, False),
        ('[remote "origin"] url = helper://x', False, False),
        ('[remote "helper::x"] promisor', False, False),
        ("[extensions] partialClone = helper::x", False, False),
        ('[remote "origin"] uploadpack = x', False, False),
        ('[submodule "a"] update = !x', False, False),
        ('[filter "user"] name = x', False, False),
        ("[rebase] instructionFormat = %s%nexec x", False, False),
        ("[gc] recentObjectsHook = x", False, False),
        ("[pull] twohead = x", False, False),
        ('[url "https://example.com/x"] insteadOf = git@', False, False),
        ("[unheard] of = 1", False, False),
        ("[unclosed", False, False),
    ],
)
def test_what_a_command_may_add(added, in_users, in_new):
    assert (not objections(USERS + added), not objections(USERS + added, False)) == (in_users, in_new)


@pytest.mark.parametrize(
    ("old", "new", "lands"),
    [
        ('"topic"', '"renamed"', True),
        ('[remote "origin"]\nurl = git@example.com:a/b.git\n', "", True),
        ("hooksPath = old\n", "", True),
        ("hooksPath = .githooks\n", "", False),
        ("hooksPath = old\nhooksPath = .githooks\n", "", False),
        ("pushurl = nowhere\n", "", False),
    ],
)
def test_what_a_command_may_rename_or_remove(old, new, lands):
    assert (not objections(USERS.replace(old, new))) == lands


def test_an_objection_shows_the_setting_as_plain_text_until_it_is_approved():
    husky = "[core]\nhooksPath = .husky/_\n"
    assert objections(husky, known=[""]) == ["core.hooksPath = .husky/_ can run a program"]
    assert objections(husky + "sshCommand = \x1b[2J", known=["", husky]) == [
        "core.sshCommand = \\x1b[2J can run a program"
    ]
