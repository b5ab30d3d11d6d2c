"""Works in folders that commands can write: by descriptor, following no link, whatever their modes.

Confined interpreters load this too, so it imports nothing.
"""

import os

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def enter(name: str, parent: int | None = None) -> int:
    """Opens a folder, and lets its owner change it. Overlays and Go's module cache leave some that refuse."""
    try:
        fd = os.open(name, _FOLDER, dir_fd=parent)
    except PermissionError as refusal:
        try:
            os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        except (RuntimeError, ValueError):  # it is a link by now, or the C library cannot do this
            raise refusal from None
        fd = os.open(name, _FOLDER, dir_fd=parent)
    try:
        if (mode := os.fstat(fd).st_mode) & 0o700 != 0o700:
            os.fchmod(fd, mode | 0o700)
    except OSError:
        os.close(fd)
        raise
    return fd


def remove(path: str) -> None:
    """Removes all that it can of a file or folder. Deep folders are moved up, so depth costs nothing."""
    try:
        top = enter(path)
    except OSError:
        _try_to_unlink(path, None)
        return
    try:
        pending = _clear(top, top)
        while pending:
            try:
                fd = enter(name := pending.pop(), top)
                try:
                    pending += _clear(fd, top)
                finally:
                    os.close(fd)
                os.rmdir(name, dir_fd=top)
            except OSError:
                pass  # The others may still go.
        os.rmdir(path)
    except OSError:
        pass  # Something in it would not go.
    finally:
        os.close(top)


def _clear(folder: int, top: int) -> list[str]:
    """Unlinks the files in `folder`, and moves its folders to `top`. Returns their names there."""
    with os.scandir(folder) as listing:
        found = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
    moved = []
    for name, is_folder in found:
        if not is_folder:
            _try_to_unlink(name, folder)
        elif folder == top:
            moved.append(name)
        else:
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError:
                os.close(enter(name, folder))  # to move a folder is to change it
                os.rename(name, new := os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
                moved.append(new)
    return moved


def _try_to_unlink(name: str, folder: int | None) -> None:
    try:
        os.unlink(name, dir_fd=folder)
    except OSError:
        pass  # It is gone, or stays: `remove` does what it can.
