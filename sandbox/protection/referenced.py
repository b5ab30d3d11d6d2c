"""The paths that are protected because something of the user's names them: a git setting, a link or PATH.

Only paths strictly inside `roots` are kept, since a root itself is what the user chose to open.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from policies.paths import beneath
from policies.tables.protected import AUTO_RUN, hook_manager_files
from sandbox.common import files
from sandbox.git import gitconfig, repository

_MAX_CONFIGS = 100
_MAX_CONFIG = 16 << 20  # bytes
_MAX_HOOKS = 200  # of one folder, beside those that git knows by name
_MAX_WORDS = 200  # of one command line
_INCLUDES = ("include.path", "includeif.*.path")
_SIGNS = (b"!", b"templatedir", *(ending.encode() for ending in gitconfig.PROGRAM_ENDINGS))
_SCRIPT_ENDINGS = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".awk", ".jar")
_SEPARATORS = str.maketrans(dict.fromkeys(";&|()<>=`!", " "))
# githooks(5), for a hooks folder that holds the project too.
_HOOKS = (
    "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg "
    "post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive "
    "post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate "
    "post-index-change"
)


class Named(NamedTuple):
    paths: frozenset[str]  # resolved, existing or not, with all beneath them; and each link on the way to one
    hooks: frozenset[str]  # those of them whose removal loosens
    sources: frozenset[str]  # the files and folders that were read: ask again when one changes


def of_repository(
    top: str, home: str, roots: Sequence[str], *, git_folder: str | None = None, config: bytes | None = None
) -> Named:
    """What git reads or runs in one work tree, or bare git folder.

    `git_folder` and `config` stand for a `.git` or a config that is about to land. The repository's own
    `config` and `hooks` are protected by their names, so they are listed only where they are links.
    """
    folder = git_folder or repository.git_folder_of(top) or (top if repository.is_git_folder(top) else None)
    configs = repository.user_configs(home)
    paths = list(configs)
    hooks: list[str] = []
    hook_folders, texts = [], {}
    if folder:
        common = repository.common_folder(folder)
        own = [f"{common}/config", f"{folder}/config.worktree"]
        configs += own
        paths += filter(os.path.islink, own)
        hook_folders.append(f"{common}/hooks")
        hooks += filter(os.path.islink, hook_folders)
        texts = {} if config is None else {own[0]: config}
    for source in configs:
        data = texts[source] if source in texts else files.read(source, _MAX_CONFIG) or b""
        for setting in gitconfig.parse(data)[0] if any(map(data.lower().__contains__, _SIGNS)) else ():
            value = (setting.value or "").partition("\0")[0]
            if not value:
                continue
            if setting.key in _INCLUDES:  # whatever its condition
                paths.append(path := _path(value, os.path.dirname(source), home))
                if path not in configs and len(configs) < _MAX_CONFIGS:
                    configs.append(path)
            elif setting.key == "init.templatedir":
                paths.append(_path(value, top, home))
            elif setting.key == "core.hookspath" and len(hook_folders) < _MAX_CONFIGS:
                path = _path(value, top, home).rstrip("/")
                # Husky's hooks, in `_`, only call the scripts in the folder above.
                for place in dict.fromkeys((path, path.removesuffix("/_"))):
                    hook_folders.append(place)
                    whole = any(beneath(path, files.real(place)) for path in (top, *roots))
                    hooks += [f"{place}/{name}" for name in _HOOKS.split()] if whole else [place]
            elif gitconfig.names_program(setting):
                paths += _programs(value, top, home)
    sources = {*configs, *hook_folders}
    for hook in (hook for place in hook_folders for hook in _hooks_in(place)):
        sources.add(hook)
        hooks += [hook] if os.path.islink(hook) else []
        hooks += (f"{top}/{name}" for name in hook_manager_files(files.read(hook)))
    loosening = _resolved(hooks, roots)
    return Named(_resolved(paths, roots) | loosening, loosening, frozenset(sources))


def _hooks_in(folder: str) -> set[str]:
    """Git's own are also looked up by name if the folder is crowded: commands can add samples unasked."""
    names = [entry.name for entry in islice(files.listing(folder), _MAX_HOOKS)]
    if len(names) == _MAX_HOOKS:
        names += (name + ending for name in _HOOKS.split() for ending in ("", ".legacy"))
    # pre-commit runs the hook that it replaced as NAME.legacy.
    return {f"{folder}/{name}" for name in names if "." not in name or name.endswith(".legacy")}


def of_user(home: str, environ: Mapping[str, str], workspace: str, roots: Sequence[str]) -> Named:
    """What the home's dot entries link to, and the new names on PATH that would shadow a program.

    The folders on PATH are no `sources`: a program that is there now may be removed and installed again.
    """
    sources = [home, environ.get("XDG_CONFIG_HOME") or f"{home}/.config", f"{home}/.local/bin"]
    links = [
        entry.path
        for folder in sources
        for entry in files.listing(folder)
        if (folder != home or entry.name.startswith(".")) and entry.is_symlink()
    ]
    paths = set(_resolved([*links, *sources[1:]], roots))
    search = environ["PATH"].split(":") if "PATH" in environ else []
    trails = [files.trail(_path(entry, workspace, home)) for entry in dict.fromkeys(search)]
    folders = list(dict.fromkeys(trail[-1] for trail in trails))
    paths.update(link for trail in trails for link in trail[:-1] if _inside(link, roots))
    for at, folder in enumerate(folders):
        if any(beneath(folder, root) for root in roots):
            later = {entry.name for other in folders[at + 1 :] for entry in files.listing(other)}
            paths.update(f"{folder}/{name}" for name in later - {e.name for e in files.listing(folder)})
    return Named(frozenset(paths), frozenset(), frozenset(sources))


def of_links(links: Iterable[str], roots: Sequence[str]) -> Named:
    """The targets of symlinks that have protected names, or that stand for a folder of settings."""
    sources, paths = frozenset(links), []
    for link in sources:
        prefix = os.path.basename(link).casefold() + "/"
        inner = [f"{link}/{name.removeprefix(prefix)}" for name in AUTO_RUN if name.startswith(prefix)]
        paths += inner or [link]
    return Named(_resolved(paths, roots), frozenset(), sources)


def _inside(path: str, roots: Sequence[str]) -> bool:
    return any(path != root and beneath(path, root) for root in roots)


def _resolved(paths: Iterable[str], roots: Sequence[str]) -> frozenset[str]:
    return frozenset(step for path in set(paths) for step in files.trail(path) if _inside(step, roots))


def _path(value: str, start: str, home: str) -> str:
    if value.startswith("~"):
        value = home + value[1:] if value[1:2] in ("", "/") else os.path.expanduser(value)
    return os.path.join(start, value)


def _programs(line: str, top: str, home: str) -> Iterator[str]:
    """The words of a command line that look like a file's path, or are files in the work tree."""
    places = {"$(git rev-parse --show-toplevel)": ".", "`git rev-parse --show-toplevel`": "."}
    for spelling, place in {**places, "${PWD}": ".", "$PWD": ".", "${HOME}": "~", "$HOME": "~"}.items():
        line = line.replace(spelling, place)
    # A path with a space in it is the whole value, or is quoted, or has a backslash before the space.
    spaced = [line, *line.split('"')[1::2], *line.split("'")[1::2]]
    bare = line.replace('"', "").replace("'", "").replace("\\ ", "\0").translate(_SEPARATORS)
    words = [word.replace("\0", " ") for word in bare.split()]
    for word in {*spaced[:_MAX_WORDS], *words[:_MAX_WORDS]}:
        path = _path(word, top, home)
        shaped = word in words and ("/" in word or word.endswith(_SCRIPT_ENDINGS)) and not word.endswith("/")
        if words[:1] == [word] and "/" not in word and word not in words[1:]:
            continue  # looked up on PATH
        if os.path.isfile(path) or (shaped and not os.path.isdir(path)):
            yield path
