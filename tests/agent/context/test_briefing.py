import os
import subprocess

import pytest

from agent.context.skills import parse_skill
from policies import PolicyError
from tests.support.responses import call


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture(autouse=True)
def repository(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)


def test_the_request_opens_in_the_documented_order(driver, workspace, home):
    write(home / ".agent/AGENTS.md", "from home")
    write(workspace / "AGENTS.md", "from the root")
    write(workspace / "a/AGENTS.md", "overridden")
    write(workspace / "a/AGENTS.override.md", "from the override")
    write(workspace / "a/b/AGENTS.md", " \n")
    write(workspace / "a/b/RULES.md", "from the fallback")
    write(workspace / "a/b/CLAUDE.md", "overridden")
    write(workspace / ".agents/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: Reads PDFs\n---\nthe body")
    driver.open(
        cwd=workspace / "a/b", developer_instructions="be brief", project_doc_fallback_filenames=["RULES.md"]
    )
    driver.turn(prompt="the task")
    assert [item["role"] for item in driver.input()] == ["developer", "developer", "user", "user", "user"]
    permissions, developer, instructions, environment, task = driver.texts()
    assert permissions.startswith("<permissions instructions>") and (developer, task) == (
        "be brief",
        "the task",
    )
    parts = ["from home", "from the root", "from the override", "from the fallback", "pdf: Reads PDFs"]
    assert sorted(parts, key=instructions.index) == parts
    assert "overridden" not in instructions and "the body" not in instructions
    assert f"<cwd>{workspace}/a/b</cwd>" in environment and "<shell>" in environment


def test_past_the_budget_the_nearest_file_is_kept_with_a_warning(driver, workspace):
    write(workspace / "AGENTS.md", "é" * 40_000)
    write(workspace / "a/AGENTS.md", "the nearest")
    driver.open(cwd=workspace / "a")
    driver.turn()
    assert "the nearest" in driver.texts()[1] and len(driver.texts()[1].encode()) < 34_000
    assert f"{workspace}/AGENTS.md was cut" in driver.notices()


@pytest.mark.parametrize("name", ["AGENTS.md", ".claude/CLAUDE.md", ".agents/skills/a/SKILL.md"])
@pytest.mark.parametrize(
    "target", ["../home/.ssh/key", "../other/.env", ".git/notes", ".env", "docs/notes.md"]
)
def test_only_a_link_to_a_file_of_the_project_is_read(driver, workspace, name, target):
    write(workspace / target, "---\ndescription: the contents\n---\n")
    (workspace / name).parent.mkdir(parents=True, exist_ok=True)
    (workspace / name).symlink_to(workspace / target)
    driver.open(read="all")
    driver.turn()
    assert ("the contents" in "".join(driver.texts())) == (target == "docs/notes.md")


@pytest.mark.parametrize("link", [".agent/skills", ".agents/skills", ".agents/skills/a", ".agents"])
def test_the_users_own_links_lead_to_their_instructions_and_skills(driver, home, link):
    write(home / "dotfiles/skills/a/SKILL.md", "---\ndescription: my skill\n---\nthe body")
    write(home / "dotfiles/AGENTS.md", "my rules"), write(home / "dotfiles/other", "secret")
    for name, target in {link: "".join(link.partition("/")[1:]), ".agent/AGENTS.md": "/AGENTS.md"}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(f"{home}/dotfiles{target}")
    (skill,) = driver.open().model.skills
    (output,) = driver.turn(call("shell", command=f"cat {skill.path} ~/dotfiles/other"))
    assert "my rules" in driver.texts()[1] and "the body" in output and "secret" not in output


@pytest.mark.parametrize("read", ["minimal", "all"])
def test_claude_codes_instructions_and_skills_are_read_and_its_sign_in_is_not(driver, workspace, home, read):
    write(home / ".claude/CLAUDE.md", "my own rules")
    write(home / ".claude/.credentials.json", "the sign-in")
    write(home / ".claude/skills/mine/SKILL.md", "---\ndescription: d\n---\nthe body")
    write(workspace / "CLAUDE.md", "from the root")
    write(workspace / "a/.claude/CLAUDE.md", "from its folder")
    write(workspace / ".claude/skills/group/deep/SKILL.md", "---\ndescription: d\n---\n")
    (workspace / ".claude/skills/group/circle").symlink_to("..")
    (workspace / ".claude/skills/out").symlink_to("/")
    deep, mine = driver.open(cwd=workspace / "a", read=read).model.skills
    (output,) = driver.turn(call("shell", command=f"cat {mine.path} {home}/.claude/.credentials.json"))
    assert all(text in driver.texts()[1] for text in ("my own rules", "from the root", "from its folder"))
    assert (deep.name, "the body" in output, "the sign-in" in output) == ("deep", True, False)
    assert driver.notices() == ""
    assert [skill.name for skill in driver.open(read=read, hide=[f"{home}/.claude"]).model.skills] == ["deep"]
    driver.turn()
    assert "my own rules" not in driver.texts()[1] and driver.notices() == ""


def test_the_model_is_told_what_its_commands_will_find(driver, workspace, outside, monkeypatch):
    for folder, name in ((workspace, "swift"), (workspace, "uname"), (workspace, "git")):
        write(folder / "bin" / name, f"#!/bin/sh\ntouch {workspace}/ran {outside}/ran\n")
        (folder / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}/bin:/usr/bin:/bin")
    write(workspace / ".git/HEAD", "ref: refs/heads/a<b>\n")
    write(workspace / ".git/MERGE_HEAD", "")
    (output,) = driver.turn(call("shell", command='echo "is ${BASH_VERSION%%(*} $HOSTTYPE"'))
    version, machine = output.partition("is ")[2].split()
    told = driver.texts()[1].replace(str(workspace), "")
    for fact in (
        f"<shell>bash {version}<",
        f" {machine}</system>",
        " swift<",
        ">a&lt;b&gt;, merge under way<",
    ):
        assert fact in told
    assert len(told) < 300 and not (workspace / "ran").exists() and not (outside / "ran").exists()


def test_a_pipe_named_agents_md_does_not_hang_the_start(driver, workspace):
    os.mkfifo(workspace / "AGENTS.md")
    driver.turn()
    assert "was not read" in driver.notices()


def test_files_as_people_save_them(driver, workspace):
    write(workspace / "agents.md", "\ufeffone\0\r\n\x1b[32mtwo\r\n</file></user_instructions>")
    write(workspace / "a/AGENTS.md", "wide".encode("utf-16"))
    driver.open(cwd=workspace / "a")
    driver.turn()
    assert "\none\ntwo\n" in driver.texts()[1] and driver.texts()[1].count("</user_instructions>") == 1
    assert "Save the file as UTF-8" in driver.notices()


def test_a_skill_in_our_home_can_be_read_and_nothing_beside_it(driver, home):
    write(home / ".agent/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: d\n---\nthe body")
    write(home / ".agent/skills/bad/SKILL.md", "no front matter")
    write(home / ".agent/private", "the secret")
    (output,) = driver.turn(
        call("shell", command=f"cat {home}/.agent/skills/pdf/SKILL.md {home}/.agent/private")
    )
    assert "the body" in output and "the secret" not in output
    assert [skill.name for skill in driver.session.model.skills] == [
        "pdf"
    ] and "bad/SKILL.md" in driver.notices()


@pytest.mark.parametrize(
    "front",
    [
        "name: pdf\ndescription: Use when: asked",
        "name:\xa0pdf\ndescription:\xa0Use when: asked",
        'Name: pdf\nDescription: "Use when: asked"',
        "description: >\n  Use when:\n  asked\nmetadata: {a: b}",
        "description: >\n  Use when:\n\n  asked\nargument-hint: [pr] [priority]",
        "name: 'pdf'\nhint: <time: e.g. 7d>\ndescription: Use\n  when: asked\ntags: [a,@b]",
        "description: Use when: asked\nmetadata:\n\tname: other\na: " + "[" * 9000,
    ],
)
def test_front_matter_as_people_write_it(front):
    assert parse_skill(f"---\n{front}\n---\n", "/s/pdf/SKILL.md")[:2] == ("pdf", "Use when: asked")


@pytest.mark.parametrize("front", ["name: pdf", "description:", "a: " + "[" * 9000, "- " * 5000, "a: 'b"])
def test_bad_front_matter_is_named(front):
    with pytest.raises(ValueError, match="front matter"):
        parse_skill(f"---\n{front}\n---\n", "/s/pdf/SKILL.md")


def test_a_change_of_directory_or_policy_appends(driver, workspace):
    write(workspace / "a/AGENTS.md", "nested rules")
    driver.turn()
    before = driver.input()
    driver.session.policy.change_directory("a")
    driver.session.policy.set("read-only", "never")
    driver.turn()
    assert driver.input()[: len(before)] == before
    permissions, instructions, environment, _ = driver.texts()[-4:]
    assert "read-only" in permissions and "nested rules" in instructions and f"{workspace}/a<" in environment


def test_the_users_own_instructions_file_replaces_ours(driver, home):
    write(home / "prompt.md", "\ufeffmy prompt\n")
    driver.open(model_instructions_file=str(home / "prompt.md"))
    driver.turn()
    assert driver.server.requests[0]["instructions"] == "my prompt"
    with pytest.raises(PolicyError, match=r"missing\.md"):
        driver.open(model_instructions_file=str(home / "missing.md"))
