"""Files that are handed over by naming them: the user's in a message, the model's in its answer."""

import os
import re
from collections.abc import Iterator, Sequence

from agent.context.images import attachment
from agent.events import Emit, Notice
from agent.items import Json
from policies import Grant, Permissions, mentions
from policies.paths import depth, unique
from sandbox import Sandbox
from sandbox.home.location import make

MAX_FILES = 10  # kept from one answer
MAX_BYTES = 16 << 20  # of each

_ATTACHED = re.compile(r'(?<!\S)@(?:"([^"\n]+)"|(\S+))')
_PUNCTUATION = ".,:;!?)]'"


def attached(text: str) -> list[str]:
    """Each `@path` or `@"a path"` in a message that the user typed."""
    found = _ATTACHED.findall(text)
    return [quoted or (bare if bare.endswith("..") else bare.rstrip(_PUNCTUATION)) for quoted, bare in found]


def read_grants(names: list[str], permissions: Permissions, cwd: str) -> tuple[Grant, ...]:
    paths = (
        mentions.opens(os.path.join(cwd, os.path.expanduser(name)), permissions) for name in names if name
    )
    return tuple(Grant("read", path) for path in unique(filter(None, paths)))


class Attachments:
    def __init__(self, box: Sandbox, folder: str | None, emit: Emit) -> None:
        """`folder` is where the user's copies go. With None, none are made."""
        self._box, self._folder, self._emit = box, folder, emit

    def images(self, paths: Sequence[str], cwd: str) -> list[Json]:
        return [attachment(self._box, path, cwd) for path in paths]

    def keep_named_in(self, answer: str) -> None:
        for path, copy in keep_temp_files(answer, self._box, self._folder) if self._folder else ():
            self._emit(Notice(f"{path} is the sandbox's own. Your copy is {copy}", "info"))


def keep_temp_files(answer: str, box: Sandbox, folder: str) -> Iterator[tuple[str, str]]:
    """Copies to `folder` each file of the private temp folder that `answer` names. Yields the two paths."""
    permissions, temp = box.permissions, box.enforcement.temp
    if not permissions.confined or (temp not in answer and "$TMPDIR/" not in answer):
        return
    names = re.findall(rf"(?<![\w.])(?:{re.escape(temp)}|\$TMPDIR)/([^\s`'\"<>*\0]+)", answer)
    shared = (
        permissions.workspace,
        *permissions.writable,
        *permissions.revealed,
        *(permissions.readable or ()),
    )
    for name in unique(os.path.normpath(name.rstrip(_PUNCTUATION)) for name in names)[:MAX_FILES]:
        if name.startswith(("..", "/")) or depth(path := f"{temp}/{name}", shared):
            continue
        try:
            data = box.read_file(path, limit=MAX_BYTES)
            # Each in a new folder, so that no name can replace an earlier copy or give one a meaning.
            copy = f"{make(f'{folder}/{os.urandom(4).hex()}')}/{os.path.basename(name).lstrip('.') or 'file'}"
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
        except OSError:
            continue  # it is gone, too large, or no regular file
        yield path, copy
