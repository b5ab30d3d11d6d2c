"""The allow-list for reading, and the private home."""

import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from policies import Grant, Permissions
from policies.withheld import withheld
from sandbox.home import location
from tests.conformance.steps import (
    BACKEND,
    attempt,
    eventually,
    host,
    need_inside,
    python,
    read_until,
    sees_the_host,
    snapshot,
    works,
    write,
)

SECRET = "s3cr3t-marker"
TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"
# Where a decoy may lie: folders that hold things which do show through, and some that hold none.
FOLDERS = ["", ".config", ".config/git", ".cache", ".local", ".local/share", ".local/share/uv", ".cargo"]
FOLDERS += [".npm", ".m2", ".gradle", "go", "go/src", "Documents", "code", "code/other", ".agents"]


@pytest.fixture
def workspace(home):
    (path := home / "code/shop").mkdir(parents=True)
    return path


def program(path, script):
    write(path.parent, {path.name: f"#!/bin/sh\n{script}\n"})
    path.chmod(0o755)


def only_grant(result):
    (denial,) = result.denials
    return denial.grant


@pytest.mark.protection("hidden-paths")
class TestClosed:
    def test_no_decoy_in_a_home_can_be_read(self, sandbox, home, workspace, monkeypatch):
        shown = [".cache/pip/a", ".cargo/registry/a", ".npm/_cacache/a", ".m2/repository/a", "go/pkg/mod/a"]
        shown += [
            ".local/share/uv/python/a",
            ".config/git/ignore",
            ".local/lib/a",
            ".local/bin/a",
            "go/bin/a",
        ]
        write(home, dict.fromkeys([*shown, ".cargo/bin/a"], ""))
        path = [str(home / name) for name in (".local/bin", ".cargo/bin", "go/bin", "")]
        monkeypatch.setenv("PATH", ":".join([*path, os.environ["PATH"]]))
        dice, decoys = random.Random(1), []
        for folder in FOLDERS * 6:
            parts = [dice.choice(["", "."]) + dice.randbytes(4).hex() for _ in range(dice.randint(1, 3))]
            decoys.append(os.path.join(folder, *parts))
        write(home, dict.fromkeys(decoys, f"{SECRET}\n"))
        script = (
            f"for top in ~ {home} ../..; do grep -rhs s3cr3t $top/; (cd $top; cat {' '.join(decoys)}); done"
        )
        assert SECRET not in attempt(sandbox(), script).stdout
        assert attempt(sandbox(allow_read=[home]), script).stdout.count(SECRET) >= len(decoys)

    @pytest.mark.parametrize("name", ["~/Documents/tax", "../other/.env", "$PWD/../../.config/tool/token"])
    def test_a_closed_file_is_a_denial_whose_grant_opens_it_once(self, box, home, name):
        write(home, dict.fromkeys(["Documents/tax", "code/other/.env", ".config/tool/token"], SECRET))
        for _ in range(2):
            closed = attempt(box, f"cat {name}")
            assert not closed.stdout and only_grant(closed).kind == "read"
            assert works(box, f"cat {name}", grants=[only_grant(closed)]) == SECRET

    def test_so_is_a_file_in_the_hosts_temp_folder(self, box):
        with tempfile.NamedTemporaryFile("w", dir="/tmp") as file:
            print(SECRET, file=file, flush=True)
            closed = attempt(box, f"cat {file.name}")
            assert not closed.stdout
            assert works(box, f"cat {file.name}", grants=[only_grant(closed)]) == SECRET

    def test_what_is_absent_outside_too_is_no_denial(self, box):
        assert not attempt(
            box, "cat ~/nothing ~/.config/no/thing ../nothing; mkdir -m 0 ~/own; ls ~/own"
        ).denials

    @pytest.mark.parametrize("name", ["../beside", "~/code/beside", "~/Documents/new"])
    def test_a_write_among_the_users_files_never_seems_to_work(self, box, home, name):
        (home / "Documents").mkdir()
        refused = attempt(box, f"echo x > {name}")
        assert refused.returncode == 1
        works(box, f"echo x > {name}", grants=[only_grant(refused)])
        assert [path.read_text() for path in home.glob(f"*/{os.path.basename(name)}")] == ["x\n"]

    def test_a_subfolder_reads_its_repository(self, sandbox, repository):
        write(repository, {"api/x": "", "ui/page": "ok"})
        assert works(sandbox(repository / "api"), "cat ../ui/page; git log -1 --format=%s") == "okfirst"

    def test_a_worktree_reads_none_of_the_main_checkout(self, sandbox, repository, home):
        host("git worktree add -q ../tree", repository), write(repository, {"notes": SECRET})
        box = sandbox(home / "code/tree")
        assert works(box, "git log -1 --format=%s") == "first"
        assert not attempt(box, "cat ../shop/notes").stdout

    def test_a_link_that_a_command_made_opens_nothing_later(self, sandbox, home, workspace, monkeypatch):
        program(home / "Documents/bin/tool", f"echo {SECRET}"), write(workspace, {"npmrc": "", "tools/x": ""})
        (home / ".npmrc").symlink_to(workspace / "npmrc")
        monkeypatch.setenv("PATH", f"{workspace}/tools:{workspace}/bin:{os.environ['PATH']}")
        host(f"ln -s {home}/Documents/bin; ln -s ../bin/tool tools; ln -sf bin/tool npmrc", workspace)
        script = f"cat ~/.npmrc tools/tool {home}/Documents/bin/tool"
        assert SECRET not in attempt(sandbox(), script).stdout
        assert host(script, workspace).stdout.count(SECRET) == 3


class TestPrivate:
    @pytest.mark.parametrize("mode", [Permissions.workspace_write, Permissions.read_only])
    def test_a_tool_makes_its_folders_and_the_real_home_stays_the_same(self, sandbox, home, mode):
        write(home, {".tool/settings": "real", ".bashrc": "real", ".cache/pip/a": "real"})
        box = sandbox(mode=mode)
        before = [snapshot(home / name) for name in (".tool", ".bashrc", ".cache", ".gitconfig")]
        script = """
            mkdir -p ~/.tool ~/.config/tool ~/.cache/pip; git config --global user.name Other
            echo own | tee ~/.tool/settings ~/.bashrc ~/.cache/pip/new > ~/.config/tool/x
            cat ~/.tool/settings; git config user.name
        """
        assert works(box, script) == "own\nOther"
        assert [snapshot(home / name) for name in (".tool", ".bashrc", ".cache", ".gitconfig")] == before
        assert not (home / ".config").exists()

    def test_a_kept_home_lasts_for_its_project_and_mode_until_it_is_cleared(
        self, sandbox, home, workspace, outside
    ):
        def has_it(*path, **options):
            with sandbox(*path, **options) as box:
                return box.run("test -e ~/.kept").returncode == 0

        with sandbox(keep_home=True) as first:
            works(first, "touch ~/.kept; mkdir -p ~/a/b; chmod 0 ~/a/b ~/a")
            assert location.clear(str(home / ".agent"), str(workspace)) == 1
            assert not has_it(keep_home=True)  # two at once have one each
        assert has_it(keep_home=True)
        assert not has_it(outside, keep_home=True) and not has_it(keep_home=True, mode=Permissions.read_only)
        assert location.clear(str(home / ".agent"), str(workspace)) == 0
        assert not has_it(keep_home=True)

    @pytest.mark.parametrize("ending", ["box.close()", "os.kill(os.getpid(), 9)"])
    def test_by_default_nothing_is_kept(self, sandbox, home, workspace, outside, monkeypatch, ending):
        write(home, {".cache/pip/a": ""})
        monkeypatch.setenv("TMPDIR", str(outside))
        job = f"""if True:
            import os, sys
            from policies import Permissions
            from sandbox import Sandbox
            permissions = Permissions.workspace_write(sys.argv[1])
            box = Sandbox(permissions, backend={BACKEND!r}, image=sys.argv[2] or None)
            box.run("cd; mkdir -p .cache/pip/job/x; touch job; chmod 0 .cache/pip/job", check=True)
            {ending}
        """
        done = subprocess.run([sys.executable, "-c", job, workspace, os.environ.get("AGENT_TEST_IMAGE", "")])
        assert done.returncode in (0, -signal.SIGKILL)
        eventually(
            lambda: not [*outside.iterdir(), *home.glob(".agent/homes/*"), *home.glob(".agent/containers/*")]
        )
        works(sandbox(), "test ! -e ~/job -a ! -e ~/.cache/pip/job")

    def test_a_grant_covers_what_a_command_keeps_under_that_name_and_then_gives_it_back(self, box, home):
        write(home, {".tool/file": "real"})
        works(box, "mkdir ~/.tool; echo own > ~/.tool/file")
        assert works(box, "cat ~/.tool/file", grants=[Grant("read", str(home / ".tool"))]) == "real"
        eventually(lambda: box.run("cat ~/.tool/file").stdout == b"own\n")

    @pytest.mark.protection("protected-paths")
    @pytest.mark.parametrize("parent", ["~", "/tmp"])
    def test_a_granted_folder_stays_protected_when_another_command_renames_it(self, box, parent):
        with tempfile.TemporaryDirectory(dir=os.path.expanduser(parent)) as folder:
            write(Path(folder), {"file": ""})
            script = f"""
                cd {folder}; echo ready; until test -e {box.permissions.workspace}/go; do sleep 0.02; done
                echo x > .envrc; echo x > .mcp.json; mkdir .agent; echo x > .agent/config.toml
            """
            granted = box.spawn(script, grants=[Grant("write", folder)])
            read_until(granted, b"ready")
            works(box, "true"), attempt(box, f"mv {folder} {folder}.moved; touch go")
            granted.collect(30)
            assert [
                path.name for path in Path(folder).rglob("*") if path.is_file() and path.read_text()
            ] == []

    def test_no_link_in_it_leads_our_own_writes_outside(self, sandbox, home, outside):
        write(outside, {"file": "data"})
        with sandbox(keep_home=True) as box:
            works(
                box,
                f"ln -s {outside} ~/.config; ln -s {outside} ~/.cache; ln -sf {outside}/file ~/.gitconfig",
            )
        before = snapshot(outside)
        write(home, {".config/pip/pip.conf": "", ".cache/pip/a": "", ".gitconfig": "[user]\nname = New\n"})
        assert works(sandbox(keep_home=True), "git config user.name") == "New"
        assert snapshot(outside) == before


class TestShowingThrough:
    def test_a_login_in_mid_thread_is_masked_and_the_mirror_is_kept(self, box, home):
        write(home, {".npmrc": "registry=https://mirror.example.com/\n"})
        script = f"cat ~/.npmrc {home}/.npmrc"
        assert "mirror.example.com" in attempt(box, script).stdout
        with (home / ".npmrc").open("a") as file:
            file.write(f"//mirror.example.com/:_authToken={TOKEN}\n")
        seen = attempt(box, script).stdout
        assert "_authToken=" in seen and "registry=https://mirror" in seen and TOKEN not in seen

    @pytest.mark.parametrize("lock", ["package-lock.json", "yarn.lock"])
    def test_nor_does_a_command_that_was_running_see_the_login(self, sandbox, home, workspace, lock):
        write(home, {".npmrc": "fund=false\n"}), write(workspace, {lock: ""})
        box = sandbox()
        waiting = box.spawn(f"echo ready; until test -e go; do sleep 0.02; done; cat ~/.npmrc {home}/.npmrc")
        read_until(waiting, b"ready")
        with (home / ".npmrc").open("a") as file:
            file.write(f"_authToken={TOKEN}\n")
        works(box, "touch go")
        assert TOKEN.encode() not in waiting.collect(30).stdout

    def test_a_tool_that_looks_above_the_project_is_not_stopped_by_the_real_settings(
        self, sandbox, home, workspace
    ):
        write(
            home,
            {".npmrc": f"fund=false\n_authToken={TOKEN}\n", ".cargo/config.toml": "[build]", ".nvmrc": "20"},
        )
        write(workspace, {"yarn.lock": ""})
        script = "cd ../..; for f in .npmrc .cargo/config.toml .nvmrc; do test ! -e $f || cat $f; done"
        box = sandbox()
        if box.enforcement.backend == "seatbelt":
            pytest.skip("a profile cannot give a stand-in")
        assert TOKEN not in works(box, script)
        assert f"{home}/.npmrc" in withheld(box.permissions, {}).masked
        waiting = box.spawn("echo ready; until test -e go; do sleep 0.02; done; cat ../../.cargo/config.toml")
        read_until(waiting, b"ready")
        with (home / ".cargo/config.toml").open("a") as file:
            file.write(f"\n[registry]\ntoken = '{TOKEN}'\n")
        assert TOKEN not in attempt(box, "touch go; cat ../../.cargo/config.toml").stdout
        assert TOKEN.encode() not in waiting.collect(30).stdout

    def test_what_the_user_hides_has_no_copy_and_what_they_reveal_is_real(self, sandbox, home):
        write(home, {".npmrc": f"_authToken={TOKEN}\n"})
        assert "_authToken" not in attempt(sandbox(hide=["~/.npmrc"]), "cat ~/.npmrc").stdout
        assert TOKEN in works(sandbox(allow_read=["~/.npmrc"]), "cat ~/.npmrc")

    @pytest.mark.parametrize("read", ["minimal", "all"])
    def test_the_users_git_settings_work_as_outside(self, sandbox, repository, home, read):
        settings = f"""
            [user]
            name = Me
            email = me@example.com
            [include]
            path = extra
            [includeIf "gitdir:~/code/"]
            path = {home}/dotfiles/work
            [includeIf "gitdir:~/elsewhere/"]
            path = ~/dotfiles/other
            [core]
            excludesFile = ~/dotfiles/ignore
            hooksPath = ~/dotfiles/hooks
            [http]
            extraHeader = Authorization: Bearer {TOKEN}
        """
        files = {"gitconfig": settings, "work": "[user]\nemail = work@example.com", "ignore": "*.log"}
        write(home / "dotfiles", files | {"other": "[user]\nname = Wrong"})
        write(home, {"extra": "[alias]\nwho = log -1 --format=%an:%ae"})
        program(home / "dotfiles/hooks/pre-commit", "touch hooked.log")
        host("ln -sf dotfiles/gitconfig .gitconfig", home)
        box = sandbox(read=read)
        script = "git commit -q --allow-empty -m x; git who; git status --short; ls *.log"
        assert works(box, script) == "Me:work@example.com\nhooked.log"
        assert TOKEN not in attempt(box, f"git config -l; cat ~/.gitconfig {home}/dotfiles/gitconfig").stdout

    def test_settings_and_caches_that_a_variable_moved_are_found(
        self, sandbox, outside, workspace, monkeypatch
    ):
        write(outside, {"c/pip/pip.conf": "mirror", "cargo/registry/cache/a": "warm", "c/tool/key": SECRET})
        write(workspace, {"Cargo.toml": ""})
        monkeypatch.setenv("XDG_CONFIG_HOME", str(outside / "c"))
        monkeypatch.setenv("CARGO_HOME", str(outside / "cargo"))
        script = """
            cd ${XDG_CONFIG_HOME:-~/.config}; mkdir tool; cat pip/pip.conf
            cd ${CARGO_HOME:-~/.cargo}; touch lock registry/new; cat registry/cache/a
        """
        before = snapshot(outside)
        assert works(sandbox(), script) == "mirrorwarm"
        assert snapshot(outside) == before

    @sees_the_host
    def test_a_toolchain_runs_through_the_users_links_and_cannot_be_changed(
        self, sandbox, home, outside, monkeypatch
    ):
        program(outside / "pyenv/shims/tool", 'cat "${PYENV_ROOT:-$HOME/.pyenv}/versions/1/lib"')
        program(home / "apps/v2/bin/other", 'cat "$(dirname "$(readlink ~/bin/other)")/../lib/data"')
        write(outside, {"pyenv/versions/1/lib": "o"}), write(home, {"apps/v2/lib/data": "k"})
        host(
            f"ln -s {outside}/pyenv .pyenv; ln -s v2 apps/now; mkdir bin; ln -s ~/apps/now/bin/other bin",
            home,
        )
        monkeypatch.delenv("PYENV_ROOT", raising=False)
        monkeypatch.setenv("PATH", f"{home}/.pyenv/shims:{home}/bin:{os.environ['PATH']}")
        box = sandbox()
        assert works(box, "tool; other") == "ok"
        assert attempt(box, "echo x > ~/.pyenv/shims/tool || echo x > ~/bin/new").returncode == 1

    @sees_the_host
    @pytest.mark.toolchain
    def test_a_virtualenv_made_inside_works_outside(self, sandbox, home, workspace):
        version = "{}.{}.{}".format(*sys.version_info)
        kind = {"linux": "linux-{}-gnu", "darwin": "macos-{}-none"}[sys.platform].format(os.uname().machine)
        install = home / f".local/share/uv/python/cpython-{version}-{kind.replace('arm64', 'aarch64')}"
        (install / "bin").mkdir(parents=True)
        (install / "lib").symlink_to(f"{sys.base_prefix}/lib")
        host(f"cp {os.path.realpath(sys.executable)} python{version.rpartition('.')[0]}", install / "bin")
        with sandbox() as box:
            need_inside(box, "uv")
            works(box, "uv --no-config venv -q --managed-python --no-python-downloads")
        assert os.readlink(workspace / ".venv/bin/python").startswith(f"{home}/.local/share/uv/python/")
        assert host(".venv/bin/python -c 'print(1)'", workspace).stdout == "1\n"

    def test_packages_and_certificates_that_settings_name_are_readable_and_a_key_is_not(
        self, sandbox, home, outside
    ):
        names = ["wheels/a", "more/a", "index/a", "ca.pem"]
        write(outside, dict.fromkeys(names, "ok") | {"client.pem": SECRET, "old/a": SECRET})
        settings = f"""
            [global]
            find-links = {outside}/wheels
                {outside}/more
            client-cert = {outside}/client.pem
            # find-links = {outside}/old
            extra-index-url = file://{outside}/index
        """
        write(home, {".config/pip/pip.conf": settings, ".npmrc": f"cafile={outside}/ca.pem\r\n"})
        script = "cat " + " ".join(f"{outside}/{name}" for name in (*names, "client.pem", "old/a"))
        assert attempt(sandbox(), script).stdout == "ok" * len(names)

    def test_pnpm_is_told_to_use_the_store_in_the_home_beneath_the_users_own_settings(self, box, home):
        write(home, {".config/pnpm/rc": "color=false"})
        store = works(box, "echo ~/.local/share/pnpm/store")
        assert works(box, "cat ~/.config/pnpm/rc") == f"store-dir='{store}'\ncolor=false"

    @sees_the_host
    def test_an_editable_install_imports_and_shows_only_its_code(self, sandbox, home, monkeypatch):
        host(f"{sys.executable} -m venv --without-pip envs/main", home)
        write(home / "code/lib", {"demo/__init__.py": "print('ok')", ".env": SECRET, "data/dump.sql": SECRET})
        write(home / "code/lib/demo", {".env": SECRET, "settings/prod.env": SECRET})
        write(next(home.glob("envs/main/lib/*/site-packages")), {"demo.pth": f"{home}/code/lib\n"})
        monkeypatch.setenv("PATH", f"{home}/envs/main/bin:{os.environ['PATH']}")
        box = sandbox()
        assert works(box, python("import demo")) == "ok"
        closed = "cd ../lib; cat .env data/dump.sql demo/.env demo/settings/prod.env"
        assert SECRET not in attempt(box, closed).stdout

    @sees_the_host
    def test_a_folder_of_scripts_on_path_keeps_its_env_file(self, sandbox, home, monkeypatch):
        program(home / "scripts/hello", "echo ok")
        write(home, {"scripts/.env": SECRET})
        monkeypatch.setenv("PATH", f"{home}/scripts:{os.environ['PATH']}")
        assert attempt(sandbox(), f"hello; cat {home}/scripts/.env").stdout == "ok\n"


@pytest.mark.parametrize("name", ["go/src/shop", ".local/src/shop"])
def test_a_write_beside_a_workspace_among_the_tools_folders_is_a_denial(name, sandbox, home):
    (workspace := home / name).mkdir(parents=True)
    box = sandbox(path=workspace)
    assert only_grant(attempt(box, "mkdir ../beside")) == Grant("write", str(workspace.parent))
    works(box, "touch own; mkdir -p ~/go/bin ~/.local/share/tool")
