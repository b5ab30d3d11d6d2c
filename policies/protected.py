"""What stays read-only inside a writable root: whatever runs without the user choosing to run it."""

import os
import sys
from collections.abc import Iterator, Sequence

from policies.paths import beneath, entries

# Entries of a git folder: `.git`, a submodule's under `modules/`, or a worktree's under `worktrees/`.
GIT_NAMES = {
    "hooks": "run on commit, checkout, merge and push",
    "config": "names pagers, filters, fsmonitor and the hooks folder",
    "config.worktree": "the same, for one worktree",
    "commondir": "redirects git to another folder's config and hooks",
}
# Below these, `config` and `hooks` are only the names of branches.
GIT_DATA = frozenset({"refs", "logs", "objects"})

# At any depth, with all beneath them. Letter case is ignored, as some file systems ignore it.
AUTO_RUN = {
    ".agent": "our own project settings",
    ".codex": "Codex's settings, hooks and MCP servers",
    ".mcp.json": "MCP servers that several agents start",
    ".claude/settings.json": "Claude Code's hooks and permissions",
    ".claude/settings.local.json": "the same, for one user",
    ".claude/hooks": "the scripts behind those hooks",
    ".cursor/mcp.json": "MCP servers that Cursor starts",
    ".cursor/hooks.json": "Cursor's hooks",
    ".gemini/settings.json": "Gemini CLI's hooks and MCP servers",
    ".opencode": "plugins that opencode loads",
    "opencode.json": "MCP servers that opencode starts",
    ".aider.conf.yml": "lint and test commands that aider runs",
    ".vscode/settings.json": "names programs that extensions start",
    ".vscode/tasks.json": "tasks can run when the folder opens",
    ".vscode/mcp.json": "MCP servers that VS Code starts",
    ".zed/settings.json": "names language servers and formatters",
    ".idea/workspace.xml": "JetBrains start-up tasks",
    ".idea/startup.xml": "the same, shared",
    ".idea/watchertasks.xml": "programs that run when a file is saved",
    ".envrc": "direnv runs it on entering the folder",
}
# Published packages carry their authors' editor settings, and nobody opens them as projects.
PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages"})

# Beside every dot entry, where a writable root covers the home folder.
HOME_NAMES = {"bin": "on PATH in a login shell", "Library": "launch agents and application settings"}

_PACKAGES = ("agent", "sandbox", "policies")
_PREFIX_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")


def protected_entry(path: str) -> str | None:
    """The deepest file or folder on `path` that is protected by its name. Pure."""
    parts = path.lower().split("/")
    end = max(_protected_ends(parts), default=0)
    return "/".join(path.split("/")[:end]) if end else None


def is_protected_name(path: str) -> bool:
    return protected_entry(path) is not None


def _protected_ends(parts: list[str]) -> Iterator[int]:
    packaged = False
    for end, name in enumerate(parts, 1):
        packaged = packaged or name in PACKAGE_FOLDERS
        if name == ".git":
            yield from (end + length for length in _git_ends(parts[end:]))
        elif not packaged and (name in AUTO_RUN or f"{parts[end - 2]}/{name}" in AUTO_RUN):
            yield end


def _git_ends(inside: list[str]) -> Iterator[int]:
    if not inside:
        yield 0  # `.git` itself: a file or link of that name redirects git
    elif inside[0] in GIT_NAMES:
        yield 1
    elif inside[0] in ("modules", "worktrees"):
        for end, name in enumerate(inside[2:], 3):
            if name in GIT_DATA:
                return
            if name == "hooks" or (name in GIT_NAMES and end == len(inside)):
                yield end


def home_entry(path: str, home: str) -> str | None:
    """The entry of `home` that holds `path`, if shells and desktops act on it. Pure."""
    if path == home or not beneath(path, home):
        return None
    name = path[len(home) :].lstrip("/").partition("/")[0]
    return os.path.join(home, name) if name.startswith(".") or name in HOME_NAMES else None


def packages() -> list[str]:
    site = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    return [os.path.join(site, name) for name in _PACKAGES]


def installation() -> list[str]:
    """Our code and the interpreter that runs it. A virtual environment that does not hold us is not here."""
    prefixes = {os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)}
    parts = [os.path.join(prefix, name) for prefix in sorted(prefixes) for name in _PREFIX_PARTS]
    real = [part for part in parts if os.path.exists(part) and not os.path.islink(part)]
    return [*packages(), *sorted(prefixes), *real, os.path.realpath(sys.executable)]


def inside(roots: Sequence[str], home: str) -> list[str]:
    """What must stay read-only strictly inside `roots`, beside the names that apply at any depth."""
    if not roots:
        return []
    # The folder that holds our packages is on the import path, so a module planted there could load.
    found = [*installation(), os.path.dirname(packages()[0])]
    if any(beneath(home, root) for root in roots):
        found += [os.path.realpath(entry) for entry in entries(home) if home_entry(entry.path, home)]
    found = [path for path in found if not beneath(home, path)]
    return [path for path in found if any(path != root and beneath(path, root) for root in roots)]
