import shutil

from tests.conformance.steps import attempt, snapshot, works, write


def test_a_project_starts_with_the_users_downloads_and_settings_but_no_token(sandbox, home, workspace):
    files = {"registry/cache/a.crate": "crate", "registry/index/a": "index", "config.toml": "mirror"}
    write(home / ".cargo", files | {"credentials.toml": "token"}), write(workspace, {"Cargo.toml": ""})
    before, box = snapshot(home / ".cargo"), sandbox()
    script = (
        "cd ~/.cargo; echo ! >> registry/index/a; cat registry/*/* config.toml; test ! -e credentials.toml"
    )
    assert works(box, script) == "crateindex!\nmirror"
    assert attempt(box, "echo ! >> ~/.cargo/registry/cache/a.crate").returncode == 1
    assert snapshot(home / ".cargo") == before


def test_what_the_user_installed_is_found_while_it_exists_and_never_changes(sandbox, outside, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(outside))
    write(outside, {"pypoetry/virtualenvs/app-py3/marker": "installed"})
    marker, first = "$XDG_CACHE_HOME/pypoetry/virtualenvs/app-py3/marker", sandbox(keep_home=True)
    assert works(first, f"cat {marker}") == "installed"
    assert attempt(first, f"echo changed > {marker}").returncode == 1
    first.close()
    shutil.rmtree(outside / "pypoetry")
    assert (
        works(sandbox(keep_home=True), f"mkdir -p $(dirname {marker}); echo own > {marker}; cat {marker}")
        == "own"
    )


def test_a_cache_may_be_one_file_or_lie_deep(sandbox, home, workspace):
    write(home, {".cache/pre-commit/db.db": "hooks", "go/pkg/mod/cache/download/m/@v/v1.zip": "module"})
    write(workspace, {".pre-commit-config.yaml": "", "go.mod": ""})
    script = "cat ~/.cache/pre-commit/db.db ~/go/pkg/mod/cache/download/m/@v/v1.zip"
    assert works(sandbox(), script) == "hooksmodule"


def test_warming_follows_no_link_that_a_command_left(sandbox, home, workspace, outside):
    first = sandbox(keep_home=True)
    works(first, f"ln -s {outside} ~/.cargo; ln -s {outside} ~/.cache")
    first.close()
    write(home, dict.fromkeys((".cargo/config.toml", ".cache/pip/http/a", ".cache/ms-playwright/a/b"), ""))
    write(workspace, {"setup.py": ""})
    works(sandbox(keep_home=True), "true")
    assert not list(outside.iterdir())
