from tests.conformance.steps import attempt, snapshot, works, write


def test_a_project_starts_with_the_users_downloads_and_settings_but_no_token(sandbox, home, workspace):
    files = {"registry/cache/a.crate": "crate", "registry/index/a": "index", "config.toml": "mirror"}
    write(home / ".cargo", files | {"credentials.toml": "token"}), write(workspace, {"Cargo.toml": ""})
    before, box = snapshot(home / ".cargo"), sandbox()
    script = (
        "cd $CARGO_HOME; echo ! >> registry/index/a; cat registry/*/* config.toml; test ! -e credentials.toml"
    )
    assert works(box, script) == "crateindex!\nmirror"
    assert attempt(box, "echo ! >> $CARGO_HOME/registry/cache/a.crate").returncode == 1
    assert snapshot(home / ".cargo") == before


def test_warming_follows_no_link_that_a_command_left(sandbox, home, workspace, outside):
    first = sandbox()
    works(first, f"ln -s {outside} $CARGO_HOME; ln -s {outside} $XDG_CACHE_HOME")
    first.close()
    write(home, {".cargo/config.toml": "", ".cache/pip/http/a": ""}), write(workspace, {"setup.py": ""})
    works(sandbox(), "true")
    assert not list(outside.iterdir())
