"""Decides whether a secret-looking file holds anything that commands do not have already.

It does not if a command wrote these very bytes, or if git tracks it. But commands can write git's index. So
a name that was ever a secret, or that entered an index while a sandbox was open, is doubted: it counts as
tracked only while the file equals the blob, which nobody can stage without knowing its content.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import stat
import sys
from collections.abc import Callable

from sandbox import files
from sandbox.git import gitindex, repository
from sandbox.secrets.record import Records

_MAX_DOUBTED = 1000  # names from one index; past that, its whole work tree is doubted


class Origins:
    def __init__(self, agent_home: str, workspace_of: Callable[[str], str]) -> None:
        self._records, self._workspace_of = Records(agent_home), workspace_of
        self._tracked: set[str] = set()  # since before any of our commands could write their index
        self._indexes: dict[str, tuple[object, dict[str, bytes]]] = {}  # top: (stamp, object ids by name)

    def note_written(self, path: str, status: os.stat_result) -> None:
        if fact := _content_fact(path, status):
            self._records.add(self._workspace_of(path), [fact])

    def doubt(self, path: str) -> None:
        self._records.add(self._workspace_of(path), [f"doubted {path}"])

    def doubt_new_names(self, top: str) -> None:
        """After the index of this work tree has changed."""
        paths = [path for name in self._index(top) if (path := f"{top}/{name}") not in self._tracked]
        facts = [f"doubted {path}" for path in (paths if len(paths) <= _MAX_DOUBTED else [top])]
        self._records.add(self._workspace_of(top), facts)

    def is_known(self, path: str, status: os.stat_result, *, first_survey: bool) -> bool:
        return self._is_tracked(path, status, first_survey) or self._was_written(path, status)

    def _was_written(self, path: str, status: os.stat_result) -> bool:
        recorded = (fact for step in files.lineage(path) for fact in self._records.facts(step))
        if not any(fact.startswith("written ") for fact in recorded):
            return False  # the usual answer, without loading hashlib
        fact = _content_fact(path, status)
        return fact is not None and self._records.has(path, fact)

    def _is_tracked(self, path: str, status: os.stat_result, first_survey: bool) -> bool:
        if path in self._tracked:
            return True
        top = repository.top_of(os.path.dirname(path))
        object_id = self._index(top).get(path[len(top) + 1 :]) if top else None
        if object_id is None:
            return False
        doubted = (self._records.has(path, f"doubted {step}") for step in files.lineage(path))
        if first_survey and not any(doubted):
            self._tracked.add(path)
            return True
        data = files.read(path) if stat.S_ISREG(status.st_mode) else None
        return data is not None and gitindex.holds(object_id, data)

    def _index(self, top: str) -> dict[str, bytes]:
        if not (folder := repository.git_folder_of(top)):
            return {}
        try:
            stamp = files.settled(os.stat(f"{folder}/index"))
        except OSError:
            return {}
        if stamp is None or self._indexes.get(top, (None,))[0] != stamp:
            self._indexes[top] = stamp, gitindex.load(folder, repository.common_folder(folder)).env_files
        return self._indexes[top][1]


def _content_fact(path: str, status: os.stat_result) -> str | None:
    import hashlib

    try:
        content = files.content(path, status)
    except OSError:
        return None
    if content is None:
        return None
    kind = "link " if isinstance(content, str) else ""
    return f"written {kind}{hashlib.sha256(os.fsencode(content)).hexdigest()}"


def is_open_for_writing(path: str) -> bool:
    """By any process. The kernel gives a read lease on a file only if it is not."""
    if sys.platform != "linux":
        return False
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    except OSError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, _signal.SIGURG)  # or a broken lease ends us with SIGIO
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False
