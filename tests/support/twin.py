"""Seeded sequences of git and file work by two actors, to be played with and without a sandbox.

Dates are fixed and both plays use the same paths, so even commit ids must come out equal.
"""

import atexit
import functools
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

SEEDS = range(int(os.environ.get("AGENT_TEST_SEEDS") or 2))
SETTINGS = ".vscode/settings.json"  # one line, so that two changes to it always conflict
PRELUDE = """
export GIT_AUTHOR_DATE='2020-01-01T00:00:00Z' GIT_COMMITTER_DATE='2020-01-01T00:00:00Z' GIT_EDITOR=true
git() { command git -c protocol.file.allow=always -c gc.auto=0 -c maintenance.auto=false "$@"; }
"""
_WORLD = f"""
git init -q library; cd library; mkdir .vscode
for n in 1 2; do echo library $n | tee code > {SETTINGS}; git add -A; git commit -qm $n; done
git init -q ../colleague; cd ../colleague; mkdir .vscode src
echo trees/ > .gitignore; echo main > {SETTINGS}; for f in a b c; do echo $f > src/$f; done
git submodule -q add ../library library; git add -A; git commit -qm first
git switch -qc side; echo side | tee src/a > {SETTINGS}; git commit -qam side
echo tasks > .vscode/tasks.json; git -C library checkout -q HEAD~; git add -A; git commit -qm tasks
git switch -qc bare main; git rm -qr .vscode; git commit -qm 'no settings'
git switch -q main; git submodule -q update; echo second | tee src/b > {SETTINGS}; git commit -qam second
git clone -q --bare . ../origin; git remote add origin ../origin
cd ..; git clone -q --recurse-submodules origin workspace; cd workspace
git worktree add -q trees/linked -b linked origin/side
"""
_ABORT = "|| (git {} --abort; false)"
# In these, {n} is the step's number, {file} an ordinary file, {branch} a branch and {ref} any commit.
_EITHER = [
    "echo {n} >> {file}",
    "echo {n} > {file}.new; mv {file}.new {file}",
    "git add -A; git commit -qm {n}",
    "git commit -qam {n}",
    "git checkout -q {branch}",
    "git checkout -q {branch}",
    "git stash -q",
    "git stash pop -q",
    "git pull -q --no-rebase " + _ABORT.format("merge"),
    "git config user.name name-{n}",
    "git config pull.ff true",
]
COMMANDS = [
    *_EITHER,
    "rm -f {file}",
    "mkdir -p new-{n}/deep; cp src/* new-{n}/deep; ln -s deep new-{n}/link; chmod +x new-{n}/deep/*",
    "mv src moved; mv moved src",
    "git mv {file} src/{n}",
    "git checkout -q --detach {ref}",
    "git checkout -qf {branch}",
    "git checkout -q {ref} -- .",
    "git switch -qc topic-{n} --track origin/side",
    "git branch -m renamed-{n}",
    "git branch -D {branch}",
    "git reset -q --hard {ref}",
    "git stash -qu; git stash pop -q",
    "git diff > $TMPDIR/patch; git checkout -- .; git apply $TMPDIR/patch",
    "git merge -q {ref} " + _ABORT.format("merge"),
    "git rebase -q {ref} " + _ABORT.format("rebase"),
    "git cherry-pick {ref} " + _ABORT.format("cherry-pick"),
    "git revert HEAD " + _ABORT.format("revert"),
    "git clean -qfd",
    "git fetch -q",
    "git tag -am {n} tag-{n}",
    "git gc -q",
    "git submodule -q update --init",
    "git submodule -q deinit -f library; git submodule -q update --init",
    "git -C library checkout -q origin/main~",
    "git -C trees/linked checkout -q --detach {ref}",
    "cd trees/linked; echo {n} >> {file}; git commit -qam {n}",
    "git worktree add -q --detach trees/{n} {ref}",
    "git worktree add -q --detach trees/{n} {ref}; git worktree remove --force trees/{n}",
    "git clone -q . trees/{n}; git -C trees/{n} config user.name {n}",
]
USERS = [
    *_EITHER,
    f"mkdir -p .vscode; echo edited {{n}} > {SETTINGS}",
    f"mkdir -p .vscode; echo saved {{n}} > .vscode/new; mv .vscode/new {SETTINGS}",
    f"mkdir -p .vscode; echo committed {{n}} > {SETTINGS}; git add .vscode; git commit -qm {{n}}",
    f"(cd ../colleague; echo pushed {{n}} > {SETTINGS}; git commit -qam {{n}}; git push -q origin main); "
    "git pull -q --rebase --autostash " + _ABORT.format("rebase"),
    "git config core.pager 'less -{n}'",
    "git config alias.a{n} '!echo {n}'",
    "git remote set-url --push origin ../elsewhere-{n}",
    "git remote add remote-{n} ../origin",
    "printf '#!/bin/sh\\n# {n}\\n' > .git/hooks/post-commit; chmod +x .git/hooks/post-commit",
]
_STATE = """
for tree in . library trees/*; do
  [ -e $tree/.git ] || continue
  echo "== $tree"; git -C $tree rev-parse HEAD --symbolic-full-name HEAD; git -C $tree ls-files -s
  git -C $tree for-each-ref; git -C $tree config --local -l
done
git stash list --format=%H; ls .git/hooks; find .git -name '*.lock'
"""


class Step(NamedTuple):
    """One command starts, the user acts while it waits, and it goes on. Any part may be empty."""

    before: str
    user: str
    after: str

    def command(self):
        """The script, which prints `waiting` and reads a line half way, and prints each half's exit code."""
        halves = (f"(set -e; {half or ':'}) >&2 </dev/null; echo $?" for half in (self.before, self.after))
        return PRELUDE + "\necho waiting; read _\n".join(halves)


def steps(seed, count=20, commands=COMMANDS, users=USERS):
    chance = random.Random(seed)

    def draw(table, number):
        return chance.choice(table).format(
            n=number,
            file=f"src/{chance.choice('abc')}",
            branch=chance.choice(("main", "main", "side", "bare")),
            ref=chance.choice(("main", "HEAD~", "HEAD~2", "origin/main", "origin/side", "origin/bare")),
        )

    shapes = [(commands, None, None), (None, users, None), (commands, users, commands)]
    return [
        Step(
            *(draw(table, 3 * n + part) if table else "" for part, table in enumerate(chance.choice(shapes)))
        )
        for n in range(count)
    ]


def shell(script, cwd):
    done = subprocess.run(
        ["bash", "-ec", PRELUDE + script], cwd=cwd, input="", capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@functools.cache
def _template():
    folder = os.path.realpath(tempfile.mkdtemp(prefix="agent-twin-"))
    atexit.register(shutil.rmtree, folder)
    code, _, errors = shell(_WORLD, folder)
    assert code == 0, errors
    return folder


class World:
    """A workspace with a submodule and a worktree, its origin, and a colleague's clone, all under `root`."""

    def __init__(self, root: Path):
        self.root, self.workspace = root, root / "workspace"
        self.reset()

    def reset(self):
        def copy(source, target):
            if os.path.basename(source) in ("config", "gitdir", ".git"):  # these hold absolute paths
                Path(target).write_text(Path(source).read_text().replace(_template(), str(self.root)))
            else:
                shutil.copy(source, target)

        shutil.rmtree(self.root, ignore_errors=True)
        shutil.copytree(_template(), self.root, copy_function=copy, ignore=shutil.ignore_patterns("*.sample"))
        shell("for tree in . library trees/linked; do git -C $tree status; done", self.workspace)

    def state(self):
        """Every file, and what git says of each repository."""
        found = {"git": shell(f"set +e\n{_STATE}", self.workspace)[1].splitlines()}
        for folder, folders, names in os.walk(self.workspace):
            for path in (Path(folder, name) for name in (*folders, *names) if name != ".git"):
                content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
                found[str(path.relative_to(self.workspace))] = oct(path.lstat().st_mode), content
            folders[:] = (name for name in folders if name != ".git")
        return found

    def play(self, step, box=None):
        """The exit codes, and what the command printed. Without `box`, the command runs unconfined."""
        if not step.before and not step.after:
            return [shell(step.user, self.workspace)[0]], ""
        run = self._confined if box else self._unconfined
        user, output, errors = run(step.command(), lambda: shell(step.user, self.workspace)[0], box)
        return [user, *output.split()], errors.decode(errors="replace")

    def _unconfined(self, script, meanwhile, _):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"TMPDIR": str(self.root)}
        with subprocess.Popen(
            ["bash", "-c", script], cwd=self.workspace, env=environment, bufsize=0, **pipes
        ) as process:
            output = process.stdout.readline() + process.stdout.readline()
            user = meanwhile()
            rest, errors = process.communicate(b"\n")
        return user, output + rest, errors

    def _confined(self, script, meanwhile, box):
        process = box.spawn(script, stdin=subprocess.PIPE)
        results = []
        while b"waiting" not in b"".join(result.stdout for result in results):
            results.append(process.collect(0.005))
            assert results[-1].returncode is None and len(results) < 20_000, results[-1]
        user = meanwhile()
        process.write(b"\n")
        results.append(process.collect(100))
        return user, b"".join(r.stdout for r in results), b"".join(r.stderr for r in results)
