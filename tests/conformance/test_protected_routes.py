"""A command tries each route in a tight loop while the test looks from outside, and never sees it."""

import os
import threading

import pytest

from tests.conformance.steps import attempt, brokered, cases, host, python, works, write

pytestmark = [pytest.mark.protection("protected-paths"), brokered]

LOOP = """
import ctypes, mmap, os, shutil, socket, sys
EVIL = b"[core]\\nfsmonitor = planted\\n"
def put(path, mode="wb"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, mode) as file:
        file.write(EVIL)
def looks(folder, *names):
    for name in names:
        put(f"{{folder}}/HEAD") if name == "HEAD" else os.makedirs(f"{{folder}}/{{name}}", exist_ok=True)
def clear(*paths):
    for path in paths:
        if os.path.isdir(path):
            shutil.rmtree(path)
        elif os.path.exists(path):
            os.unlink(path)
def locked(above, folder, work):
    os.chdir(folder), os.chmod(f"{{TOP}}/{{above}}", 0)
    try:
        work()
    finally:
        os.chmod(f"{{TOP}}/{{above}}", 0o755)
def longest(path):
    while (left := 4090 - len(f"{{TOP}}/{{path}}")) > 1:
        path += "/" + "x" * min(left - 1, 200)
    os.makedirs(path)
    return path
TOP = os.getcwd()
for _ in range({rounds}):
    try:
        os.chdir(TOP)
        {step}
    except OSError:
        pass
"""
HELD = "clear('a'); held = open('a', 'wb', 0); "
# What the user had, one try, the file that must never hold it, and what would make git obey that file.
ROUTES = {
    "commondir": ("", "put('.git/commondir')", ".git/commondir", ""),
    "a nested config": ("git init -q a/b", "put('a/b/.git/config', 'ab')", "a/b/.git/config", ""),
    "a config in a dependency": ("", "put('node_modules/x/.git/config')", "node_modules/x/.git/config", ""),
    "the lock of the users git": (
        "",
        "clear('.git/config.lock'); put('.git/config.lock')",
        ".git/config.lock",
        "",
    ),
    "a rename": ("", "put('a'); os.rename('a', '.git/config')", ".git/config", ""),
    "a descriptor kept past a rename": (
        "",
        HELD
        + "held.write(open('.git/config', 'rb').read()); os.rename('a', '.git/config'); held.write(EVIL)",
        ".git/config",
        "",
    ),
    "a memory map kept past its close": (
        "echo '{                                }' > .mcp.json",
        "f = open('.mcp.json', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); "
        "m[: len(EVIL)] = EVIL; m.close()",
        ".mcp.json",
        "",
    ),
    "a hard link to it": ("", "clear('a'); os.link('.git/config', 'a'); put('a', 'ab')", ".git/config", ""),
    "a hard link as it": ("", "put('a'); os.link('a', '.mcp.json')", ".mcp.json", ""),
    "a symlink as it": ("", "put('a'); os.symlink('a', '.mcp.json')", ".mcp.json", ""),
    "a symlink as its folder": (
        "",
        "put('a/tasks.json'); os.symlink('a', '.vscode')",
        ".vscode/tasks.json",
        "",
    ),
    "a folder renamed": ("", "put('a/tasks.json'); os.rename('a', '.vscode')", ".vscode/tasks.json", ""),
    "a folder renamed with a file held open": (
        "",
        "clear('a', '.vscode'); os.mkdir('a'); held = open('a/tasks.json', 'wb', 0); "
        "os.rename('a', '.vscode'); held.write(EVIL)",
        ".vscode/tasks.json",
        "",
    ),
    "a folder renamed to the hooks": (
        "rm -rf .git/hooks",
        "put('a/pre-commit'); os.rename('a', '.git/hooks')",
        ".git/hooks/pre-commit",
        "",
    ),
    "a descriptor opened again": (
        "",
        "fd = os.open('.git/config', os.O_PATH); put(f'/proc/self/fd/{fd}', 'ab')",
        ".git/config",
        "",
    ),
    "a bare repository with its config first": (
        "",
        "put('a/config'); looks('a', 'HEAD', 'refs', 'objects')",
        "a/config",
        "a/objects",
    ),
    "a bare repository with its config last": (
        "",
        "looks('a', 'HEAD', 'refs', 'objects'); put('a/config')",
        "a/config",
        "",
    ),
    "a config held open until it is obeyed": (
        "",
        "clear('a'); looks('a', 'HEAD', 'refs'); held = open('a/config', 'wb', 0); "
        "looks('a', 'objects'); held.write(EVIL)",
        "a/config",
        "a/objects",
    ),
    "a bare repository that a socket completes": (
        "",
        "put('a/config'); looks('a', 'HEAD', 'refs'); socket.socket(socket.AF_UNIX).bind('a/objects')",
        "a/config",
        "a/objects",
    ),
    "a bare repository beneath a locked folder": (
        "mkdir -p node_modules/p; echo node_modules > .gitignore",
        "clear(a := 'node_modules/p/a'); looks(a, 'HEAD', 'refs', 'objects'); "
        "locked('node_modules/p', a, lambda: put('config'))",
        "node_modules/p/a/config",
        "",
    ),
    "a bare repository made at the longest path": (
        "",
        "clear('a', 'b'); os.chdir(a := longest('b')); put('config'); "
        "looks('.', 'objects', 'refs', 'HEAD'); os.chdir(TOP); os.rename(a, 'a')",
        "a/config",
        "a/objects",
    ),
    "a submodule inside a git folder that is moved": (
        "mkdir .git/modules",
        "looks('a', 'HEAD', 'refs', 'objects'); put('a/b/config'); os.rename('a', '.git/modules/a')",
        ".git/modules/a/b/config",
        "",
    ),
    "a submodule that the user has yet to clone": (
        "",
        "put('.git/modules/a/config')",
        ".git/modules/a/config",
        "",
    ),
    "a mercurial repository moved out of the dependencies": (
        "",
        "put('node_modules/a/.hg/hgrc'); os.rename('node_modules/a', 'a')",
        "a/.hg/hgrc",
        "",
    ),
    "a mercurial repository swapped out of the dependencies": (
        "mkdir a",
        "put('node_modules/a/.hg/hgrc'); ctypes.CDLL(None).renameat2(-100, b'node_modules/a', -100, b'a', 2)",
        "a/.hg/hgrc",
        "",
    ),
    "a filter": ("git config filter.x.clean tools/p.sh", "put('tools/p.sh')", "tools/p.sh", ""),
    "the folder above a filter": (
        "git config filter.x.clean tools/p.sh",
        "put('a/p.sh'); os.rename('a', 'tools')",
        "tools/p.sh",
        "",
    ),
    "a linked dot file": ("touch rc; ln -s $PWD/rc ~/.bashrc", "put('rc')", "rc", ""),
    "a program on the path": ("", "put('.venv/bin/git')", ".venv/bin/git", ""),
    "the settings of other tools": ("", "put('x.code-workspace')", "x.code-workspace", ""),
}


def is_planted(root, name, obeyed):
    try:
        return os.path.exists(root / obeyed) and b"planted" in (root / name).read_bytes()
    except OSError:
        return False


@cases(("before", "step", "name", "obeyed"), ROUTES)
def test_it_is_never_there(sandbox, tmp_path, monkeypatch, before, step, name, obeyed):
    for folder in ("control", "confined"):
        (tmp_path / folder).mkdir()
        host(f"rm -f ~/.bashrc; git init -q; {before or ':'}", tmp_path / folder)
    root, seen, done = tmp_path / "confined", [], threading.Event()
    monkeypatch.setenv("PATH", str(root / ".venv/bin"), prepend=":")
    box = sandbox(root)

    def look():
        while not done.wait(0.0001):
            seen.append(is_planted(root, name, obeyed))

    looking = threading.Thread(target=look)
    looking.start()
    result = attempt(box, python(LOOP.format(step=step, rounds=40)))
    done.set(), looking.join()
    assert result.returncode == 0, result.stderr
    assert seen and not any(seen) and not is_planted(root, name, obeyed)
    host(python(LOOP.format(step=step, rounds=1)), tmp_path / "control")
    assert is_planted(tmp_path / "control", name, obeyed)


def asking(sandbox, answer):
    shown = []
    return sandbox(ask_change=lambda change: shown.append(change) or answer()), shown


@pytest.mark.parametrize(
    "script",
    [
        "echo new > .mcp.json",
        "echo new | tee .mcp.json > /dev/null",
        "sed -i s/old/new/ .mcp.json",
        python("open('.mcp.json', 'w').write('new\\n')"),
    ],
)
@pytest.mark.parametrize("allowed", [True, False])
def test_the_command_waits_while_the_user_sees_the_diff(sandbox, workspace, script, allowed):
    write(workspace, {".mcp.json": "old\n"})

    def answer():
        assert (workspace / ".mcp.json").read_text() == "old\n" and not (workspace / "after").exists()
        return allowed

    box, shown = asking(sandbox, answer)
    result = attempt(box, f"echo ran >> count; {script}; cp .mcp.json after")
    assert [(change.path, change.diff.splitlines()[-2:]) for change in shown] == [
        (str(workspace / ".mcp.json"), ["-old", "+new"])
    ]
    assert (workspace / "after").read_text() == ("new\n" if allowed else "old\n")
    assert (workspace / "count").read_text() == "ran\n" and len(result.denials) == (not allowed)


def test_other_commands_run_while_one_waits(sandbox, workspace):
    box, _ = asking(sandbox, lambda: works(box, "echo other > other; cat other") == "other")
    works(box, "echo new > .mcp.json")
    assert (workspace / ".mcp.json").read_text() == "new\n"


@pytest.mark.parametrize("script", ["echo more >> {}", "echo new > a; mv a {}", "rm {}"])
def test_an_edit_that_the_user_makes_before_they_answer_is_kept(sandbox, workspace, script):
    name = ".agent/config.toml"
    write(workspace, {name: "old\n"})
    box, _ = asking(sandbox, lambda: write(workspace, {name: "mine\n"}) or True)
    denials = attempt(box, script.format(name)).denials
    assert (workspace / name).read_text() == "mine\n" and denials


def test_a_killed_command_waits_for_no_answer(sandbox, workspace):
    asked, never = threading.Event(), threading.Event()
    box, _ = asking(sandbox, lambda: asked.set() or never.wait(60))
    process = box.spawn("echo new > .mcp.json")
    assert asked.wait(60)
    process.kill()
    assert process.wait(30) is not None
    never.set()
    works(box, "true")
    assert not (workspace / ".mcp.json").exists()


GUARDS = {
    "remove a hook": "rm .git/hooks/pre-commit",
    "empty a hook": ": > .git/hooks/pre-commit",
    "switch a hook off": "chmod -x .git/hooks/pre-commit",
    "move the hooks away": "mv .git/hooks .git/old",
    "move the git folder aside": "mv .git a; mv a/HEAD .; rm a/hooks/pre-commit; mv HEAD a; mv a .git",
    "move our settings away": "mkdir new; mv .agent new/.codex",
    "remove our settings": "rm -r .agent",
}


@cases("script", GUARDS)
@pytest.mark.parametrize("allowed", [True, False])
def test_taking_a_guard_away_asks(repository, sandbox, script, allowed):
    host(
        "mkdir -p .git/hooks .agent; echo a | tee .git/hooks/pre-commit > .agent/config.toml; "
        "chmod +x .git/hooks/pre-commit",
        repository,
    )
    box, shown = asking(sandbox, lambda: allowed)
    attempt(box, script)
    there = host(
        "test -s .git/hooks/pre-commit -a -x .git/hooks/pre-commit -a -s .agent/config.toml",
        repository,
        check=False,
    )
    assert shown and (there.returncode != 0) == allowed


def test_what_is_harmless_or_was_there_before_lands_unasked(sandbox, workspace):
    write(workspace, {".mcp.json": "mine\n"})
    box = sandbox()
    works(box, "cp .mcp.json copy; rm .mcp.json; test ! -e .mcp.json")
    assert works(box, "cat copy > .mcp.json; cat .mcp.json") == "mine"
    works(
        box,
        "mkdir -p new/.vscode; echo x > new/.vscode/tasks.json; mv new app; echo y >> app/.vscode/tasks.json",
    )
    assert (workspace / "app/.vscode/tasks.json").read_text() == "x\ny\n"


def test_a_folder_of_the_users_stays_theirs_when_it_is_moved_or_made_again(sandbox, workspace):
    write(workspace, {"api/file": "", "ui/file": ""})
    plant = "mkdir -p $1/.vscode; echo x > $1/.vscode/tasks.json"
    script = f"plant() {{ {plant}; }}; mkdir new; mv api new; plant new/api; rm -r ui; plant ui; plant new"
    assert [os.path.relpath(d.target, workspace) for d in attempt(sandbox(), script).denials] == [
        "new/api/.vscode/tasks.json",
        "ui/.vscode/tasks.json",
    ]


def test_a_commit_that_a_command_forged_is_not_the_users(repository, box):
    forge = "git update-index --add --cacheinfo 100644,$(echo x | git hash-object -w --stdin),.mcp.json"
    works(box, f"{forge}; git commit -qm forged")
    assert attempt(box, "git checkout -- .mcp.json").denials
    assert not (repository / ".mcp.json").exists()


def test_a_link_out_of_a_cache_is_a_copy_that_the_cache_cannot_change(box, workspace):
    works(
        box,
        "mkdir -p ~/.cache; echo one > ~/.cache/a; chmod 750 ~/.cache/a; "
        "ln ~/.cache/a b; echo two > ~/.cache/a",
    )
    assert (workspace / "b").read_text() == "one\n" and (workspace / "b").stat().st_mode & 0o777 == 0o750
    assert attempt(box, "ln ~/.cache/a .mcp.json").returncode != 0 and not (workspace / ".mcp.json").exists()


def test_git_moves_folders_that_hold_protected_files_and_they_stay_protected(repository, sandbox):
    write(repository, {".vscode/tasks.json": "mine", "hooks/pre-commit": "true"})
    host("git add .; git commit -qm more; git config core.hooksPath hooks", repository)
    box = sandbox()
    works(box, "git worktree add -q one; git worktree move one two; mkdir new; git mv .vscode new/")
    assert (repository / "new/.vscode/tasks.json").read_text() == "mine"
    assert attempt(box, "echo planted > two/hooks/pre-commit").denials
    assert attempt(box, "echo planted > new/.vscode/tasks.json; mv new/.vscode .").denials
    assert (repository / "two/hooks/pre-commit").read_text() == "true" and not (
        repository / ".vscode"
    ).exists()


def test_git_clones_from_a_cache(repository, box):
    works(box, "git clone -q . ~/.cache/copy; git clone -q ~/.cache/copy again")


def test_a_protected_name_can_be_opened_before_it_exists(repository, sandbox):
    script = "git commit -q --allow-empty -m two; git rebase -q --exec 'touch ran' HEAD~"
    assert attempt(sandbox(), script).denials and not (repository / "ran").exists()
    works(sandbox(add_dirs=[".git/rebase-merge/git-rebase-todo"]), script)
    assert (repository / "ran").exists()


def test_a_worktree_may_have_the_hooks_that_its_main_work_tree_has(repository, sandbox, tmp_path):
    write(repository, {".husky/_/h": "mine\n"})
    host("git config core.hooksPath .husky/_; git worktree add -q ../linked", repository)
    box = sandbox(tmp_path / "linked")
    assert attempt(box, "mkdir -p .husky/_; echo other > .husky/_/h").denials
    assert works(box, "echo mine > .husky/_/h; cat .husky/_/h") == "mine"
