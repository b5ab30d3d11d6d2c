import pytest

from policies import Permissions, mentions
from policies.permissions import NOT_READABLE


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch(0o755)


def test_programs_on_path_are_followed_to_their_installs(workspace, outside, home, monkeypatch):
    needed = [".pyenv/versions/3/lib/os.py", ".rustup/x", "bin/tool", ".local/lib/x", "apps/t/pyvenv.cfg"]
    needed += [".nvm/versions/node/v1/x", "conda/envs/a/x", "npm/lib/node_modules/other/x", "brew/Cellar/x"]
    closed = ["notes", ".local/share/notes", "project/lib/secret.rb", "go/src/app/.env", ".cargo/token"]
    make(home, *needed, *closed, ".pyenv/shims/python", ".pyenv/.git/HEAD", ".cargo/bin/rustup", "go/pkg/x")
    make(home, "project/bin/run", "project/.git/HEAD", "apps/t/bin/t", "go/bin/x", ".local/bin/x")
    make(home, "conda/conda-meta/x", "conda/condabin/conda", "npm/lib/node_modules/cli/dist/cli.js")
    make(home, "brew/bin/brew", "brew/.git/HEAD")
    (home / ".local/bin/t").symlink_to(home / "apps/t/bin/t")
    (home / ".local/bin/cli").symlink_to(home / "npm/lib/node_modules/cli/dist/cli.js")
    folders = ".pyenv/shims .cargo/bin bin .local/bin project/bin go/bin conda/condabin brew/bin ."
    monkeypatch.setenv(
        "PATH", ":".join([*(f"{home}/{name}" for name in folders.split()), "/usr/bin", "", "/"])
    )
    monkeypatch.delenv("RUSTUP_HOME")
    blocks = Permissions.workspace_write(workspace).blocks_read
    assert [name for name in needed if blocks(f"{home}/{name}")] == []
    assert {blocks(f"{home}/{name}") for name in closed} == {blocks(str(outside))} == {NOT_READABLE}
    assert blocks("/usr/bin/env") is blocks(f"{workspace}/x") is None


def test_another_projects_virtualenv_does_not_lead_to_documents(workspace, home, monkeypatch):
    make(home, "Documents/tax", "scripts/tool", "other/.venv/pyvenv.cfg")
    (home / "other/.venv/bin").symlink_to(home / "Documents")
    (home / "bin").symlink_to(home / "scripts")
    monkeypatch.setenv("PATH", f"{home}/other/.venv/bin:{home}/bin")
    blocks = Permissions.workspace_write(workspace).blocks_read
    assert (blocks(f"{home}/Documents/tax"), blocks(f"{home}/scripts/tool")) == (NOT_READABLE, None)


def test_a_repository_of_dotfiles_does_not_open_the_home(home):
    make(home, ".git/HEAD", "code/shop/x")
    assert Permissions.workspace_write(home / "code/shop").blocks_read(f"{home}/notes") == NOT_READABLE


def test_setuptools_finder_leads_to_the_package_alone(workspace, home, monkeypatch):
    make(home, "env/pyvenv.cfg", "env/bin/python", "lib/demo/__init__.py", "lib/.env")
    make(home, finder := "env/lib/python3.12/site-packages/__editable___demo_finder.py")
    (home / finder).write_text(f"MAPPING: dict[str, str] = {{'demo': '{home}/lib/demo'}}\n")
    monkeypatch.setenv("PATH", f"{home}/env/bin")
    blocks = Permissions.workspace_write(workspace).blocks_read
    assert (blocks(f"{home}/lib/demo/x.py"), blocks(f"{home}/lib/.env")) == (None, NOT_READABLE)


@pytest.mark.parametrize("name", ["~", "/", "~/.ssh/key", "~/absent", "WORKSPACE/link", "relative", "/a\0"])
def test_a_mention_opens_no_secret_no_whole_home_and_no_commands_link(workspace, home, name):
    make(home, ".ssh/key", "notes")
    (workspace / "link").symlink_to(home / "notes")
    permissions = Permissions.workspace_write(workspace)
    assert mentions.opens(name.replace("WORKSPACE", str(workspace)), permissions) is None
    assert mentions.opens("~/notes", permissions) == str(home / "notes")
