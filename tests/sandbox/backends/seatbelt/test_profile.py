import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.permissions import Network, Permissions
from policies.tables import protected
from sandbox.backends.seatbelt.profile import generate, kernel_path
from tests.sandbox.backends.seatbelt.evaluator import Seatbelt

HOME, PROJECT, TEMP = "/Users/me", "/Users/me/project", "/private/tmp/agent-1"
BASE = Permissions(
    "workspace-write", PROJECT, HOME, f"{HOME}/.agent", writable=(PROJECT,), hidden=(f"{HOME}/.ssh",)
)
ODD = ['a"b', "a) (allow default", "new\nline", "back\\slash", "a.*", "[x]", "é", "a=b", "$x", ";"]
PLAIN = ["a", "b", "ab", ".git", "hooks", "config", ".agent", ".vscode", "settings.json", "Library", ".zshrc"]
RARE = [
    "modules",
    "worktrees",
    "refs",
    "commondir",
    "node_modules",
    ".GIT",
    "Hooks",
    ".envrc",
    ".agentx",
    ".git/modules/m",
]


def profile_of(**changes):
    return generate(BASE._replace(**changes), temp=TEMP, proxy_port=4000)


def seatbelt(**changes):
    return Seatbelt(profile_of(**changes))


def tails(names, most):
    return st.lists(st.sampled_from(names), max_size=most).map(lambda parts: "".join(f"/{p}" for p in parts))


@st.composite
def policies(draw, names):
    """Entries are drawn from a small tree, so that they often nest and coincide."""
    pool = ["/Users", HOME, PROJECT]
    for _ in range(6):
        pool.append(draw(st.sampled_from(pool)) + draw(tails(names, 2)))
    some = st.lists(st.sampled_from(pool), max_size=3).map(tuple)
    fields = {name: draw(some) for name in ("writable", "protected", "unprotected", "hidden", "revealed")}
    repositories = draw(some)
    fields["protected"] += tuple(f"{folder}/.git/config" for folder in repositories)
    pool += [f"{folder}/.git" for folder in repositories]
    paths = st.tuples(st.sampled_from(pool), tails(names, 4)).map("".join)
    return BASE._replace(**fields, readable=draw(st.none() | some)), [
        *pool,
        *draw(st.lists(paths, min_size=20, max_size=20)),
    ]


@settings(max_examples=60)
@given(policies(PLAIN + ODD[:4]) | policies(["a", *ODD]))
def test_the_profile_decides_as_the_permissions_do(case):
    permissions, paths = case
    kernel = Seatbelt(generate(permissions, temp=TEMP, proxy_port=4000))
    for path in paths:
        assert kernel.allows("file-read-data", path) == (not permissions.blocks_read(path)), path
        for operation in ("file-write-data", "file-write-mode", "file-link"):
            assert kernel.allows(operation, path) == (not permissions.blocks_write(path)), path


@settings(max_examples=60)
@given(policies(PLAIN + RARE))
def test_no_mix_of_names_and_exceptions_opens_what_the_permissions_block(case):
    permissions, paths = case
    kernel = Seatbelt(generate(permissions, temp=TEMP, proxy_port=4000))
    for path in filter(permissions.blocks_write, paths):
        assert not kernel.allows("file-write-create", path), path


SURVEYED = (f"{PROJECT}/.git/config", f"{PROJECT}/.git/modules/a/hooks")


def spellings(name):
    return name, name.upper(), name.replace("s", "\u017f")


def test_every_auto_run_name_is_denied_at_any_depth_in_any_case_before_it_exists():
    kernel = seatbelt()
    for name in (*protected.AUTO_RUN, *(f"a{ending}" for ending in protected.AUTO_RUN_ENDINGS)):
        for spelling in (*spellings(name), f"deep/er/{name}"):
            assert not kernel.allows("file-write-create", f"{PROJECT}/{spelling}"), spelling
        assert kernel.allows("file-write-create", f"{PROJECT}/{name}x")


def test_gits_names_are_denied_in_old_and_new_repositories_until_granted():
    kernel = seatbelt(protected=(f"{PROJECT}/bare/config", f"{PROJECT}/bare/hooks"))
    for name in (*protected.GIT_NAMES, "config.lock"):
        for folder in (".git", ".git/modules/a/b", ".git/worktrees/w", "node_modules/p/.git", "bare"):
            assert not any(
                kernel.allows("file-write-create", f"{PROJECT}/{folder}/{s}") for s in spellings(name)
            )
    assert not kernel.allows("file-write-create", f"{PROJECT}/new/.git", vnode_type="REGULAR-FILE")
    assert not kernel.allows("file-write-unlink", f"{PROJECT}/.git", vnode_type="DIRECTORY")
    granted = seatbelt(unprotected=(f"{PROJECT}/.git/config",))
    names = ("config", "config.lock", "hooks/x")
    assert [granted.allows("file-write-create", f"{PROJECT}/.git/{n}") for n in names] == [True, True, False]


def test_no_folder_or_link_can_take_a_settings_folders_name_until_a_file_in_it_is_granted():
    kernel, granted = seatbelt(), seatbelt(unprotected=(f"{PROJECT}/.vscode/tasks.json",))
    for kind in ("DIRECTORY", "SYMLINK"):
        assert not kernel.allows("file-write-create", f"{PROJECT}/.vscode", vnode_type=kind)
        assert kernel.allows("file-write-create", f"{PROJECT}/node_modules/p/.vscode", vnode_type=kind)
    assert granted.allows("file-write-create", f"{PROJECT}/.vscode", vnode_type="DIRECTORY")
    assert kernel.allows("file-write-create", f"{PROJECT}/.config", vnode_type="REGULAR-FILE")


@pytest.mark.parametrize(
    "name",
    [
        ".git/index",
        ".git/refs/heads/config",
        ".git/modules/a/refs/heads/hooks/x",
        "node_modules/p/.vscode/tasks.json",
        ".gitignore",
    ],
)
def test_ordinary_files_with_like_names_stay_writable(name):
    assert seatbelt(protected=SURVEYED).allows("file-write-create", f"{PROJECT}/{name}")


@pytest.mark.parametrize("name", [".opencode/node_modules/p/index.js", ".git/modules/a/hooks/refs/x"])
def test_an_exception_below_a_protected_name_lifts_nothing(name):
    assert not seatbelt(protected=SURVEYED).allows("file-write-create", f"{PROJECT}/{name}")


def test_a_workspace_below_a_protected_name_works_and_keeps_its_own_protected_names():
    root = f"{HOME}/.codex/work (1)"
    kernel = seatbelt(writable=(root,), protected=(f"{root}/.git/hooks",))
    assert kernel.allows("file-write-data", f"{root}/main.py")
    assert not kernel.allows("file-write-data", f"{root}/.git/config")
    assert not kernel.allows("file-write-data", f"{root}/.envrc")


@pytest.mark.parametrize("name", ODD)
def test_a_path_never_changes_the_text_of_the_profile(name):
    def with_name(name):
        root = f"{PROJECT}/{name}"
        return profile_of(writable=(root,), hidden=(f"{root}/.env",))

    odd = with_name(name)
    assert odd.text == with_name("p" * len(name)).text
    assert "/Users" not in odd.text
    assert any(word.partition("=")[2] == f"{PROJECT}/{name}" for word in odd.arguments()[2:])


def test_no_folder_above_a_guarded_path_can_be_renamed():
    kernel = seatbelt(hidden=(f"{PROJECT}/a/b/.env",), protected=(f"{PROJECT}/c/.git/hooks",))
    for folder in ("", "/a", "/a/b", "/c"):
        assert not kernel.allows("file-write-unlink", PROJECT + folder, vnode_type="DIRECTORY")
        assert kernel.allows("file-write-create", f"{PROJECT}{folder}/new")
    assert kernel.allows("file-write-unlink", f"{PROJECT}/a/other", vnode_type="DIRECTORY")
    assert not kernel.allows("file-write-unlink", TEMP, vnode_type="DIRECTORY")


@pytest.mark.parametrize(
    ("given_as", "seen_as"),
    [
        ("/var/folders/x/T", "/private/var/folders/x/T"),
        ("/tmp/w", "/private/tmp/w"),
        ("/System/Volumes/Data/Users/me/w", "/Users/me/w"),
        ("/various/w", "/various/w"),
    ],
)
def test_rules_name_the_path_that_the_kernel_sees(given_as, seen_as):
    kernel = seatbelt(writable=(given_as,), hidden=(f"{given_as}/key",))
    assert kernel.allows("file-write-data", f"{seen_as}/file")
    assert not kernel.allows("file-read-data", f"{seen_as}/key")


def test_the_way_to_a_readable_folder_can_be_walked_but_not_listed():
    kernel = seatbelt(readable=("/usr",))
    assert kernel.allows("file-read-metadata", HOME)
    assert not kernel.allows("file-read-data", HOME)
    assert not kernel.allows("file-read-metadata", f"{HOME}/notes")


def test_read_only_writes_the_private_folder_and_never_a_real_cache():
    kernel = seatbelt(mode="read-only", writable=(), caches=(f"{HOME}/.npm",))
    assert kernel.allows("file-write-create", f"{TEMP}/clone/.git/config")
    assert kernel.allows("file-read-data", f"{HOME}/.npm/x")
    for path in (f"{PROJECT}/x", f"{HOME}/.npm/x", "/private/tmp/x", f"{TEMP}0/x"):
        assert not kernel.allows("file-write-create", path)


def test_only_terminals_opened_inside_can_be_used_even_if_all_is_writable():
    kernel = seatbelt(writable=("/",))
    for operation in ("file-read-data", "file-write-data"):
        assert not kernel.allows(operation, "/dev/ttys003")
        assert not kernel.allows(operation, "/dev/disk0")
        assert kernel.allows(operation, "/dev/ttys003", extension="com.apple.sandbox.pty")
        assert kernel.allows(operation, "/dev/null")


def connects(kernel, target):
    assert not kernel.allows("network-outbound", target, side="local")
    return kernel.allows("network-outbound", target, side="remote")


def test_only_the_proxy_and_named_ports_are_reachable():
    kernel = seatbelt(network=Network(hosts=("example.com",), ports=(5432,), publish=(3000,), public=True))
    assert [port for port in (22, 3000, 4000, 5432) if connects(kernel, f"localhost:{port}")] == [
        3000,
        4000,
        5432,
    ]
    assert not connects(kernel, "example.com:443")
    assert kernel.allows("network-inbound", "localhost:3000", side="local")
    assert not kernel.allows("network-inbound", "localhost:3001", side="local")


def test_a_waiver_opens_the_loopback_and_nothing_else():
    kernel = seatbelt(waived=frozenset({"host-loopback"}))
    assert connects(kernel, "localhost:22")
    assert not connects(kernel, "example.com:443")
    assert not connects(kernel, f"{PROJECT}/socket")


def test_unix_sockets_work_in_the_private_folder_alone():
    kernel = seatbelt()
    assert connects(kernel, f"{TEMP}/socket")
    for path in ("/private/var/run/mDNSResponder", f"{PROJECT}/.git/fsmonitor--daemon.ipc"):
        assert not connects(kernel, path)


def test_the_hosts_processes_and_services_are_out_of_reach():
    kernel = seatbelt()
    for operation in ("signal", "process-info-pidinfo"):
        assert not kernel.allows(operation, "")
        assert kernel.allows(operation, "", target="same-sandbox")
    for service in ("SecurityServer", "coreservices.launchservicesd", "pasteboard.1", "cfprefsd.daemon"):
        assert not kernel.allows("mach-lookup", f"com.apple.{service}")
    assert kernel.allows("mach-lookup", "com.apple.bsd.dirhelper")
    assert not kernel.allows("mach-lookup", "com.apple.bsd.dirhelper", xpc=True)
    assert not kernel.allows("sysctl-read", "kern.procargs2")
    assert kernel.allows("sysctl-read", "machdep.cpu.brand_string")


def test_process_pools_and_openmp_get_what_they_ask_for_at_start():
    kernel = seatbelt()
    assert kernel.allows("sysctl-read", "kern.sysv.semmns")
    assert kernel.allows("ipc-posix-shm", "/__KMP_REGISTERED_LIB_123_501")
    assert not kernel.allows("ipc-posix-shm", "apple.cfprefs.501v1")


def test_the_default_permissions_give_a_profile_that_hides_every_store(workspace):
    permissions = Permissions.workspace_write(workspace)
    profile = generate(permissions, temp=TEMP, proxy_port=4000)
    kernel = Seatbelt(profile)
    assert permissions.hidden
    assert not any(kernel.allows("file-read-data", f"{kernel_path(path)}/x") for path in permissions.hidden)
    assert sum(map(len, profile.arguments())) < 100_000  # a tenth of what macOS lets a command line hold


def test_a_secret_in_the_project_can_be_listed_but_not_read():
    kernel = seatbelt(hidden=(f"{PROJECT}/.env", f"{HOME}/.ssh"))
    assert kernel.allows("file-read-metadata", f"{PROJECT}/.env")
    assert not kernel.allows("file-read*", f"{PROJECT}/.env")
    assert not kernel.allows("file-read-metadata", f"{HOME}/.ssh")
