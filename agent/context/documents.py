"""Finds AGENTS.md and CLAUDE.md. A repository chooses where its links point, so the sandbox reads them."""

import codecs
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent.config import Settings
from policies.paths import beneath
from sandbox import Sandbox

Warn = Callable[[str], None]

_NAMES = ("AGENTS.override.md", "AGENTS.md")
_CLAUDE = "CLAUDE.md"


class Document(NamedTuple):
    path: str
    text: str


def folders_down(project: str, cwd: str) -> list[str]:
    """From the project's root down to `cwd`."""
    folders = [cwd]
    while folders[-1] != project and beneath(folders[-1], project):
        folders.append(os.path.dirname(folders[-1]))
    return folders[::-1]


def named(folder: str, names: Sequence[str]) -> list[str]:
    """The paths in `folder` with these names, in this order, whatever their letter case."""
    try:
        entries = sorted(os.listdir(folder))  # names only: contents come through the sandbox
    except OSError:
        return []
    found = [entry for name in names for entry in entries if entry.lower() == name.lower()]
    return [os.path.join(folder, entry) for entry in found]


def readable(box: Sandbox, paths: Sequence[str]) -> list[str]:
    """For another agent's files: if the user has hidden them from us, that needs no warning."""
    return [path for path in paths if not box.permissions.blocks_read(os.path.realpath(path))]


def in_project(paths: Sequence[str], project: str, warn: Warn) -> list[str]:
    """Those that are the project's own files. A link could lead to any secret that commands can read."""
    kept = []
    for path in paths:
        real = os.path.realpath(path)
        if beneath(real, project) and ".git" not in real[len(project) :].casefold().split("/"):
            kept.append(path)
        else:
            warn(f"{path} was not read: it leads out of the project's files. Put a copy in its place.")
    return kept


def read_text(box: Sandbox, path: str, limit: int, warn: Warn) -> tuple[str, bool]:
    """At most `limit` bytes of the file as text, and whether there was more. Empty if it is unreadable."""
    try:
        if box.permissions.blocks_read(os.path.realpath(path)):
            raise PermissionError  # not even a secret file's stand-in
        data = box.read_file(os.path.realpath(path), limit=limit + 1, truncate=True)
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data[:limit], final=len(data) <= limit)
    except OSError as error:
        rule = box.permissions.blocks_read(os.path.realpath(path))
        warn(f"{path} was not read: {f'it leads to a path that is {rule}' if rule else error.strerror}.")
        return "", False
    except UnicodeDecodeError as error:
        warn(f"{path} was not read: byte {error.start} is not UTF-8. Save the file as UTF-8.")
        return "", False
    text = re.sub(r"\0|\x1b\[[\d;]*m", "", text)  # padding and colour codes, as exports and pastes leave them
    return text.replace("\r\n", "\n").replace("\r", "\n").strip(), len(data) > limit


def read_documents(box: Sandbox, settings: Settings, warn: Warn) -> list[Document]:
    """One document a folder, general to specific. The nearest have first call on the budget."""
    budget = settings.project_doc_max_bytes
    if not budget:
        return []
    names = (*_NAMES, *settings.project_doc_fallback_filenames, _CLAUDE)
    folders = folders_down(settings.project, settings.cwd)
    home = box.permissions.home
    found = (named(f, names) + named(f"{f}/.claude", [_CLAUDE]) * (f != home) for f in folders)
    project = [in_project(paths, settings.project, warn) for paths in found]
    # The user's own file has a budget to itself, so that no repository can crowd it out.
    brought = readable(box, named(f"{home}/.claude", [_CLAUDE]))
    own = _read_within(box, [named(settings.home, _NAMES) + brought], budget, warn)
    return own + _read_within(box, project, budget, warn)


def _read_within(box: Sandbox, folders: list[list[str]], budget: int, warn: Warn) -> list[Document]:
    documents = []
    for candidates in reversed(folders):
        for path in candidates:
            text, cut = read_text(box, path, budget, warn)
            if cut:
                fate = f"cut to its first {budget} bytes" if text else "left out"
                warn(f"{path} was {fate}. Shorten it, or raise project_doc_max_bytes.")
            if text:
                budget = 0 if cut else budget - len(text.encode())
                documents.append(Document(path, text + "\n[The rest of this file is left out.]" * cut))
            if text or cut:
                break
    return documents[::-1]
