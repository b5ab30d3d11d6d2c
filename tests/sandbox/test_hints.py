from policies.permissions import Grant, Permissions
from sandbox import Denial
from sandbox.denials import describe


def test_a_write_in_read_only_mode_is_told_to_change_the_mode(workspace, outside):
    def hint(folder, permissions):
        denial = Denial("write", f"{folder}/file", "rule", Grant("write", str(folder)))
        return describe(denial, permissions).rpartition("(")[2]

    assert hint(workspace, Permissions.read_only(workspace)) == "-s workspace-write)."
    assert hint(outside, Permissions.read_only(workspace)) == f"-s workspace-write --add-dir {outside})."
    assert hint(outside, Permissions.workspace_write(workspace)) == f"--add-dir {outside})."
