"""Decides whether a secret-looking file holds anything that commands do not have already.

It does not if a command wrote these very bytes, or if git tracks it. But commands can write git's index. So
a name that was ever a secret, or a `.env` that entered an index while a sandbox was open, is distrusted:
it counts as tracked only while the file equals the blob, which nobody can stage without knowing its content.
So is a `.env` with a secret that its blob lacks. The saved state marks such names "doubted".
"""

import os
from collections.abc import Callable, Iterable

from sandbox.common import files
from sandbox.git import gitindex, repository
from sandbox.secrets.saved_state import Records

_MAX_DISTRUSTED = 1000  # names from one index; past that, its whole work tree is distrusted


class Origins:
    def __init__(self, agent_home: str, workspace_of: Callable[[str], str]) -> None:
        self.records, self._workspace_of = Records(agent_home), workspace_of
        self.linked: set[str] = set()
        self._tracked: set[str] = set()  # since before any of our commands could write their index

    def note_written(self, path: str, source: str | None) -> None:
        """`source` leads to the file that was examined. It is None for a link, whose text then counts."""
        if fact := _content_fact(path, source):
            self.records.add(self._workspace_of(path), [fact])

    def distrust(self, path: str) -> None:
        self._tracked.discard(path)
        self.records.add(self._workspace_of(path), [f"doubted {path}"])

    def note_linked(self, path: str) -> None:
        """A `.env` led to it, so it counts as one even if a command removes the link."""
        self.linked.add(path)
        self.records.add(self._workspace_of(path), [f"linked {path}"])

    def note_locked(self, folder: str) -> None:
        """It was locked while a sandbox was open, as test suites do, so it hides nothing from the scanner."""
        self.records.add(self._workspace_of(folder), [f"locked {folder}"])

    def recall(self, workspace: str) -> list[str]:
        """The files that were secrets there, or are distrusted for another reason."""
        self.linked.update(self.records.paths(workspace, "linked "))
        return self.records.paths(workspace, "doubted ")

    def distrust_new_names(self, top: str) -> None:
        """After the index of this work tree has changed."""
        folder = repository.git_folder_of(top)
        names = gitindex.env_files(folder, repository.common_folder(folder)) if folder else ()
        paths = [path for name in names if (path := f"{top}/{name}") not in self._tracked]
        facts = [f"doubted {path}" for path in (paths if len(paths) <= _MAX_DISTRUSTED else [top])]
        self.records.add(self._workspace_of(top), facts)

    def tracked(self, paths: Iterable[str]) -> dict[str, bytes]:
        """Those that an index lists, with their object ids."""
        tops: dict[str, str | None] = {}
        names: dict[str, set[bytes]] = {}
        for path in paths:
            if (folder := path.rpartition("/")[0]) not in tops:
                tops[folder] = repository.top_of(folder)
            if top := tops[folder]:
                names.setdefault(top, set()).add(os.fsencode(path[len(top) + 1 :]))
        return {
            f"{top}/{os.fsdecode(name)}": object_id
            for top, wanted in names.items()
            if (git := repository.git_folder_of(top))
            for name, object_id in gitindex.find(git, repository.common_folder(git), wanted).items()
        }

    def holds_nothing_new(
        self, path: str, source: str | None, object_id: bytes | None, *, trusting: bool
    ) -> bool:
        """`trusting`: the index's word is enough for a name that is not distrusted."""
        if object_id is None:
            return self._was_written(path, source)
        distrusted = (self.records.has(path, f"doubted {step}") for step in files.lineage(path))
        if path in self._tracked or (trusting and not any(distrusted)):
            self._tracked.add(path)
            return True
        data = files.read(source) if source else None
        return (data is not None and gitindex.holds(object_id, data)) or self._was_written(path, source)

    def distrust_if_filled_in(self, path: str, object_id: bytes, stand_in: bytes) -> None:
        """A tracked `.env` may hold secrets that git does not: the user's own, or decrypted by a filter."""
        data = files.read(path) or b""
        masked = set(data.splitlines()).difference(stand_in.splitlines())
        if not masked or gitindex.holds(object_id, data):
            return
        from sandbox.git.objects import Store

        git = repository.git_folder_of(repository.top_of(os.path.dirname(path)) or "") or ""
        with Store(f"{repository.common_folder(git)}/objects", len(object_id)) as store:
            blob = store.read(object_id)
        if not blob or not masked.issubset(blob.data.splitlines()):
            self.distrust(path)

    def _was_written(self, path: str, source: str | None) -> bool:
        recorded = (fact for step in files.lineage(path) for fact in self.records.facts(step))
        if not any(fact.startswith("written ") for fact in recorded):
            return False  # the usual answer, without loading hashlib
        fact = _content_fact(path, source)
        return fact is not None and self.records.has(path, fact)


def _content_fact(path: str, source: str | None) -> str | None:
    import hashlib

    try:
        content = files.read(source) if source else os.readlink(path)
    except OSError:
        return None
    if content is None:
        return None
    kind = "link " if isinstance(content, str) else ""
    return f"written {kind}{hashlib.sha256(os.fsencode(content)).hexdigest()}"
