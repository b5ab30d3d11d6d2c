import os

from sandbox.common import folders


def test_removal_minds_neither_depth_nor_modes_and_follows_no_link(workspace, outside):
    (outside / "file").touch()
    (workspace / "link").symlink_to(outside)
    fd = os.open(workspace, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("deep", dir_fd=fd)
        os.symlink(outside, "out", dir_fd=fd)
        above, fd = fd, os.open("deep", os.O_RDONLY, dir_fd=fd)
        os.fchmod(above, 0)
        os.close(above)
    os.close(fd)
    folders.remove(str(workspace))
    assert not workspace.exists() and os.listdir(outside) == ["file"]
