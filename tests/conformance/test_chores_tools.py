"""Real compilers and package managers, against registries that each test makes."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

import pytest

from tests.conformance.steps import cases, host, need_inside, sees_the_host, snapshot, works, write

pytestmark = pytest.mark.toolchain

NODE = {
    "child processes": "console.log(require('child_process').execSync('echo ok').toString())",
    "cpus and interfaces": "os.networkInterfaces(); os.cpus()[0] && console.log('ok')",
    "worker threads": "new (require('worker_threads').Worker)('console.log(`ok`)', {eval: true})",
    "watch a folder": "fs.watch('.', () => (console.log('ok'), process.exit())); "
    "setInterval(() => fs.writeFileSync('f', ''), 50)",
    "fetch its own server": "const s = http.createServer((_, r) => r.end('ok')).listen(0, async () => {"
    "console.log(await (await fetch(`http://localhost:${s.address().port}`)).text()); process.exit() })",
}
NPM = "npm --no-audit --no-fund --no-update-notifier --loglevel=error"
CRATE = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
PARENT = "<groupId>demo</groupId><artifactId>base</artifactId><version>1</version>"


def tarball(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


@pytest.fixture
def online(sandbox, site):
    return sandbox(allow_hosts=[site.address])


@pytest.fixture
def python_index(site):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        wheel.writestr("demo.py", "print('ok')")
        wheel.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        wheel.writestr(
            "demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("demo-1.0.dist-info/RECORD", "")
    name = "demo-1.0-py3-none-any.whl"
    site.pages |= {"/demo/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": data.getvalue()}
    return site.url


@pytest.fixture
def npm_install(site, workspace):
    package = {"name": "demo", "version": "1.0.0"}
    data = tarball({"package/package.json": json.dumps(package), "package/index.js": "console.log('ok')"})
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()
    versions = {"1.0.0": package | {"dist": {"tarball": f"{site.url}/demo.tgz", "integrity": integrity}}}
    site.pages |= {"/demo": json.dumps({"name": "demo", "versions": versions}).encode(), "/demo.tgz": data}
    write(workspace, {"package.json": json.dumps({"scripts": {"test": "node -e 'require(`demo`)'"}})})
    return f"{NPM} install demo --registry {site.url}"


def test_make_and_gcc_build_a_program(box, workspace):
    need_inside(box, "make", "cc")
    sources = {
        "main.c": "#include <stdio.h>\nchar *f(void);\nint main() { puts(f()); }",
        "f.c": 'char *f() { return "ok"; }',
    }
    write(workspace, sources | {"Makefile": "main: main.o f.a\nf.a: f.o\n\tar rcs $@ $^\n"})
    assert works(box, "make -j2 >&2; ./main") == "ok"


def test_pytest_runs(box, workspace):
    need_inside(box, "python3 -c 'import pytest'")
    write(workspace, {"test_it.py": "def test_it(tmp_path, capfd):\n    (tmp_path / 'f').touch()"})
    assert "1 passed" in works(box, "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest")


def test_pip_installs_into_a_new_venv(online, python_index):
    need_inside(online, "python3 -c 'import ensurepip'")
    install = f"pip install -q --disable-pip-version-check -i {python_index} demo"
    assert works(online, f"python3 -m venv .venv; . .venv/bin/activate; {install}; python -m demo") == "ok"


def test_uv_installs_into_a_new_venv(online, python_index):
    need_inside(online, "uv")
    install = f"uv --no-config pip install -p .venv --index-url {python_index} demo"
    assert works(online, f"uv venv --no-python-downloads; {install}; .venv/bin/python -m demo") == "ok"


@cases("code", NODE)
def test_node_works(box, code):
    need_inside(box, "node")
    assert works(box, 'node -e "$(cat)"', input=code) == "ok"


def test_npm_installs_and_runs_scripts(online, npm_install):
    need_inside(online, "npm")
    assert works(online, f"{npm_install} >&2; {NPM} -s test") == "ok"


@sees_the_host
def test_npm_installs_offline_from_the_users_warm_cache(sandbox, npm_install, workspace, home):
    need_inside(sandbox(), "npm")
    host(f"{npm_install}; rm -r node_modules", workspace)
    before = snapshot(home / ".npm")
    assert works(sandbox(), f"{npm_install} --offline >&2; {NPM} -s test") == "ok"
    assert snapshot(home / ".npm") == before


def test_cargo_builds_and_tests(box, workspace):
    need_inside(box, "cargo")
    write(workspace, {"Cargo.toml": CRATE.format("app"), "src/main.rs": "fn main() {}\n#[test]\nfn it() {}"})
    assert "1 passed" in works(box, "cargo test --offline")


def test_cargo_fetches_a_crate(online, site, workspace):
    need_inside(online, "cargo")
    data = tarball({"demo-1.0.0/Cargo.toml": CRATE.format("demo"), "demo-1.0.0/src/lib.rs": ""})
    entry = {
        "name": "demo",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(data).hexdigest(),
    }
    site.pages["/config.json"] = json.dumps({"dl": site.url}).encode()
    site.pages |= {"/de/mo/demo": json.dumps(entry).encode(), "/demo/1.0.0/download": data}
    manifest = CRATE.format("app") + '[dependencies]\ndemo = { version = "1", registry = "local" }'
    write(workspace, {"Cargo.toml": manifest, "src/lib.rs": ""})
    # Before 1.68, a sparse registry is behind a flag.
    old = tuple(map(int, works(online, "cargo -V").split()[1].split(".")[:2])) < (1, 68)
    cargo = "RUSTC_BOOTSTRAP=1 cargo -Z sparse-registry" if old else "cargo"
    works(online, f"CARGO_REGISTRIES_LOCAL_INDEX=sparse+{site.url}/ {cargo} fetch")
    assert "/demo/1.0.0/download" in [request.path for request in site.requests]


def test_java_compiles_and_uses_temp(box, workspace):
    need_inside(box, "javac -version")
    main = 'java.io.File.createTempFile("app", "").delete(); System.out.println("ok");'
    write(
        workspace,
        {"App.java": f"class App {{ public static void main(String[] a) throws Exception {{ {main} }} }}"},
    )
    assert works(box, "javac App.java; java App") == "ok"


def test_maven_fetches_into_its_repository(sandbox, named_site, workspace, home):
    box = sandbox(allow_hosts=["app.example.com", named_site.address])
    need_inside(box, "mvn")
    named_site.pages["/demo/base/1/base-1.pom"] = POM.format(PARENT).encode()
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{named_site.named}</url></mirror>"
    pom = POM.format(f"<parent>{PARENT}</parent><artifactId>app</artifactId>")
    write(workspace, {"pom.xml": pom, "s.xml": f"<settings><mirrors>{mirror}</mirrors></settings>"})
    # Java takes the home folder from the password file, and this test's home is not there.
    script = 'MAVEN_OPTS="-Duser.home=$HOME $MAVEN_OPTS" mvn -B -s s.xml -gs s.xml validate'
    assert "BUILD SUCCESS" in works(box, script)
    assert not list(home.glob(".m2/**/*.pom"))


@pytest.mark.parametrize("options", ["", "--proxytunnel", "--proxy socks5h://${http_proxy#http://}"])
def test_curl_finds_the_proxy(online, site, options):
    need_inside(online, "curl")
    assert works(online, f"curl -fsS {options} {site.url}") == "hello"


def test_git_clones_through_the_proxy(online, site, outside):
    host("git init -q; git commit -q --allow-empty -m remote; git update-server-info", outside)
    files = (path for path in (outside / ".git").rglob("*") if path.is_file())
    site.pages |= {f"/{path.relative_to(outside)}": path.read_bytes() for path in files}
    assert (
        works(online, f"git clone -q {site.url}/.git $TMPDIR/c; git -C $TMPDIR/c log --format=%s") == "remote"
    )
