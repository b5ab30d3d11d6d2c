"""Changes files as the broker does, telling a `Recorder` first, with no sandbox."""

import os
import stat
from contextlib import contextmanager

from sandbox.journal.recorder import Recorder


def tree(root):
    """Each path beneath `root`, with its mode and content."""
    found = {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            mode = os.lstat(path := os.path.join(folder, name)).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, root)] = mode, content
    return found


class Recorded:
    def __init__(self, root, plan, fds, tag=1):
        self.root, self.tag, self._fds = str(root), tag, fds
        self.recorder = Recorder(plan, fds)

    def close(self):
        self.recorder.close()
        while self._fds:
            os.close(self._fds.pop())

    @contextmanager
    def _at(self, path):
        place = os.path.normpath(os.path.join(self.root, path))
        if os.path.realpath(os.path.dirname(place)) != os.path.dirname(place):
            raise NotADirectoryError(path)
        parent = os.open(os.path.dirname(place), os.O_PATH | os.O_DIRECTORY)
        try:
            yield parent, os.path.basename(place), place
        finally:
            os.close(parent)

    def _do(self, action, *arguments):
        try:
            action(*arguments)
        except OSError:
            self.recorder.failed(self.tag)
            raise

    def _pinned(self, announce, place):
        fd = os.open(place, os.O_PATH | os.O_NOFOLLOW)
        try:
            if stat.S_ISLNK(mode := os.fstat(fd).st_mode) or (
                announce == self.recorder.writing and not stat.S_ISREG(mode)
            ):
                raise OSError("not a file")
            announce(self.tag, fd, place)
        finally:
            os.close(fd)

    def write(self, path, data, how="w"):
        with self._at(path) as (parent, name, place):
            if os.path.lexists(place):
                self._pinned(self.recorder.writing, place)
            else:
                self.recorder.creating(self.tag, parent, name, place, False)
            with open(place, how) as file:
                file.write(data)

    def mkdir(self, path):
        with self._at(path) as at:
            self.recorder.creating(self.tag, *at, True)
            self._do(os.mkdir, at[2])

    def symlink(self, path, target):
        with self._at(path) as at:
            self.recorder.creating(self.tag, *at, False)
            self._do(os.symlink, target, at[2])

    def remove(self, path):
        with self._at(path) as at:
            self.recorder.removing(self.tag, *at)
            self._do(os.rmdir if os.path.isdir(at[2]) and not os.path.islink(at[2]) else os.unlink, at[2])

    def remove_tree(self, path):
        place = os.path.join(self.root, path)
        for name in os.listdir(place) if os.path.isdir(place) and not os.path.islink(place) else ():
            self.remove_tree(f"{path}/{name}")
        self.remove(path)

    def move(self, path, new_path):
        with self._at(path) as at, self._at(new_path) as new:
            self.recorder.moving(self.tag, *at, *new, False)
            self._do(os.rename, at[2], new[2])

    def exchange(self, path, other):
        with self._at(path) as at, self._at(other) as new:
            self.recorder.moving(self.tag, *at, *new, True)
            for source, target in (at[2], f"{at[2]}~"), (new[2], at[2]), (f"{at[2]}~", new[2]):
                os.rename(source, target)

    def chmod(self, path, mode):
        with self._at(path) as at:
            self._pinned(self.recorder.changing_mode, at[2])
            os.chmod(at[2], mode)

    def savepoint(self):
        return self.recorder.savepoint(self.tag)

    def settle(self):
        self.recorder.settle(self.tag)

    def at_random(self, random, count):
        def path():
            return "/".join(random.choices("abc", k=random.choice((1, 1, 2, 2, 3))))

        for _ in range(count):
            action, *arguments = random.choice(
                [
                    (self.write, str(random.random())),
                    (self.write, "more", "a"),
                    (self.mkdir,),
                    (self.mkdir,),
                    (self.symlink, path()),
                    (self.remove,),
                    (self.remove_tree,),
                    (self.move, path()),
                    (self.move, path()),
                    (self.move, path()),
                    (self.chmod, random.choice((0o700, 0o755))),
                ]
            )
            try:
                action(path(), *arguments)
            except OSError:
                continue
