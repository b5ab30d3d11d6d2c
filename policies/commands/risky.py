"""Commands that act on the outside world or throw work away. They ask even inside the sandbox."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from policies.commands.rules import Rule, RuleIndex, parse_pattern
from policies.commands.shell import Command
from policies.commands.words import Word, has_option, operands, path_of, program
from policies.paths import beneath, depth
from policies.permissions import Permissions

# What it does, and the patterns that do it. They match as a user's `ask` rules do.
RISKY = {
    "runs as another user": ("sudo|doas|su|pkexec",),
    "changes a remote repository": (
        "git push|send-email|send-pack",
        "git lfs|subtree push",
        "hg push",
        "jj git push",
        "svn commit|ci",
    ),
    "publishes a package or an image": (
        "npm|pnpm|yarn|bun publish|unpublish|deprecate",
        "yarn npm publish",
        "cargo publish|yank",
        "uv|poetry|flit|hatch|pdm publish",
        "twine upload",
        "gem push|yank",
        "mvn|mvnw deploy",
        "mvn|mvnw clean deploy",
        "gradle|gradlew publish",
        "dotnet nuget push",
        "docker|podman|helm push",
        "docker|podman image push",
        "docker|podman --push",
    ),
    "acts on a forge in the user's name": (
        "gh|glab pr|mr|issue|release|repo|gist create|merge|close|delete|edit|comment|review|upload|archive",
        "gh workflow run",
        "gh secret set|delete",
        "gh api -f|-F|--field|--raw-field|--input|-X|--method",
    ),
    "changes deployed infrastructure": (
        "terraform|tofu apply|destroy",
        "pulumi up|destroy",
        "kubectl apply|create|delete|patch|replace|scale|drain",
        "helm install|upgrade|uninstall|rollback",
        "fly|flyctl|vercel|netlify|wrangler|firebase|serverless|cdk deploy|destroy",
        "aws s3 rm|rb|mv|sync",
    ),
    "throws away uncommitted work": (
        "git reset --hard",
        "git clean",
        "git checkout|switch -f|--force|--discard-changes",
        "git stash clear",
        "git worktree remove -f|--force",
    ),
    "throws away history": ("git filter-branch|filter-repo", "git reflog expire|delete"),
    "overwrites a disk or stops the machine": ("mkfs|mkfs.ext4|wipefs|shutdown|reboot|poweroff|halt",),
}
_DOWNLOADERS = frozenset({"curl", "wget", "fetch", "http", "https"})
_INTERPRETERS = frozenset({"python", "perl", "ruby", "node", "php"})
_HISTORY = ("/.git", "/.git/*", "/.git/objects", "/.git/refs")
_TEMP = ("/tmp", "/var/tmp", "/private/tmp", "/private/var/folders")
_FIND_NEUTRAL = frozenset({"-delete", "-type", "-depth", "-mindepth", "-maxdepth", "-xdev", "-print"})


@cache
def _index() -> RuleIndex:
    rows = ((pattern, why) for why, patterns in RISKY.items() for pattern in patterns)
    return RuleIndex([Rule(parse_pattern(pattern, "RISKY"), "ask", why) for pattern, why in rows])


def find(commands: Sequence[Command], permissions: Permissions) -> Iterator[tuple[Command, str]]:
    """Each risky command, and what it does."""
    downloads = {command.group for command in commands if program(command.words[0]) in _DOWNLOADERS}
    for command in commands:
        if command.group in downloads and _runs_input(command):
            yield command, "runs a download as code"
        elif why := _listed(command.words) or _destroys(command, permissions):
            yield command, why


def is_guarded_push(command: Command, permissions: Permissions, asks: bool) -> bool:
    """A push to the repository's own remote, which the sandbox decides by what it really sends."""
    network = permissions.network
    # With a login and a host of their own, commands push directly unless a grant covers the remote.
    own_login = permissions.environment.keep or permissions.revealed
    direct = any(c.has_secret for c in network.credentials) or (
        own_login and (network.hosts or network.public)
    )
    granted = any(grant.kind == "push" for grant in network.git)
    return _is_own_push(command, permissions) and (granted or (asks and not direct))


def needs_push_grant(command: Command, permissions: Permissions) -> bool:
    return _is_own_push(command, permissions) and not is_guarded_push(command, permissions, asks=False)


def _is_own_push(command: Command, permissions: Permissions) -> bool:
    words = command.words
    if [word.text for word in words[:2]] != ["git", "push"] or command.folder != permissions.workspace:
        return False
    return next((word.text for word in operands(words[2:])), "origin") in permissions.remotes


def _runs_input(command: Command) -> bool:
    name = (program(command.words[0]) or "").rstrip("0123456789.")
    first = [word.text for word in command.words[1:2]]
    return command.runs_input or (name in _INTERPRETERS and first in ([], ["-"]))


def _listed(words: Sequence[Word]) -> str | None:
    if program(words[0]) is None:
        return None
    rule = next((rule for rule, match in _index().resembling(words) if match == "yes"), None)
    return None if rule is None or _is_rehearsal(words) else rule.reason


def _is_rehearsal(words: Sequence[Word]) -> bool:
    texts = [word.text for word in words]
    if program(words[0]) in ("sudo", "doas", "su", "pkexec") or {"--no-dry-run", "--"} & set(texts):
        return False
    short = texts[1:2] in (["clean"], ["push"]) and not has_option(words, "-e -o") and has_option(words, "-n")
    return (short and texts[0] == "git") or not {"--dry-run", "--dry-run=client", "--help"}.isdisjoint(texts)


def _destroys(command: Command, permissions: Permissions) -> str | None:
    name, arguments = program(command.words[0]), command.words[1:]
    targets = operands(arguments)
    if name == "git" and targets and targets[0].text in ("checkout", "restore"):
        unstages = has_option(arguments, "-S --staged") and not has_option(arguments, "-W --worktree")
        everything = any(word.text in (".", "./", ":/", "*") for word in targets)
        return "throws away uncommitted work" if everything and not unstages else None
    if name == "find" and any(word.text == "-delete" for word in arguments):
        if not _FIND_NEUTRAL.issuperset(word.text for word in arguments if word.head.startswith("-")):
            return None  # it picks what to delete
        targets = list(arguments[:1]) if not arguments[0].may_be_option else [Word(".", ".")]
    elif name == "mv":
        return "moves the repository's history" if any(_is_history(w.text) for w in targets[:-1]) else None
    elif name != "rm" or not has_option(arguments, "-r -R --recursive"):
        return None
    return next(filter(None, (_loss(word, command.folder, permissions) for word in targets)), None)


def _is_history(path: str) -> bool:
    return f"/{path}".rstrip("/").endswith(_HISTORY)


def _loss(target: Word, folder: str | None, permissions: Permissions) -> str | None:
    """What removing `target`, with all beneath it, would cost."""
    workspace, path = permissions.workspace, path_of(target, folder)
    if path is None or "\0" in path:
        return "deletes the repository's history" if _is_history(target.text) else None
    parent, name = os.path.split(os.path.normpath(path))
    path = os.path.join(os.path.realpath(parent) if len(parent) < 1024 else parent, name)
    if not target.exact and name == "*":
        path = os.path.dirname(path)
    if beneath(workspace, path) or beneath(permissions.home, path):
        return "deletes the workspace" if beneath(workspace, path) else "deletes the home folder"
    matches_git = not target.exact and name.startswith(".") and fnmatchcase(".git", name[:64])
    if beneath(path, workspace):
        return "deletes the repository's history" if _is_history(path) or matches_git else None
    unconfined = not permissions.confined
    return "deletes a folder outside the workspace" if unconfined and not depth(path, _TEMP) else None
