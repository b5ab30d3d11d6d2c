import errno
import os
from pathlib import Path

import pytest

from sandbox.workspace import quarantine


def test_a_folder_swapped_for_a_link_leads_nowhere(workspace, outside, home):
    (outside / ".envrc").write_text("the user's")
    (workspace / "a").symlink_to(outside)
    with pytest.raises(OSError):
        quarantine.take(str(workspace / "a/.envrc"), str(workspace), str(home))
    assert (outside / ".envrc").read_text() == "the user's"


def test_a_file_or_link_is_copied_to_a_home_on_another_filesystem(workspace, outside, home, monkeypatch):
    rename = os.rename

    def within_a_folder(source, destination, **folders):
        if "dst_dir_fd" not in folders:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, destination, **folders)

    monkeypatch.setattr(os, "rename", within_a_folder)
    (workspace / "file").write_text("planted")
    (workspace / "link").symlink_to(outside)
    assert Path(quarantine.take(f"{workspace}/file", str(workspace), str(home))).read_text() == "planted"
    assert os.readlink(quarantine.take(f"{workspace}/link", str(workspace), str(home))) == str(outside)
    assert os.listdir(workspace) == []


def test_with_no_usable_home_it_stays_under_a_harmless_name(workspace):
    (workspace / ".envrc").write_text("planted")
    place = Path(quarantine.take(f"{workspace}/.envrc", str(workspace), "/dev/null/home"))
    assert list(workspace.iterdir()) == [place] and place.name != ".envrc"
    assert place.read_text() == "planted"
