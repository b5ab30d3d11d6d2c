import os
import shutil
import subprocess
import sys

import pytest

from sandbox.network import NODE_PRELOAD, proxy_environment
from tests.support.needs import need
from tests.support.servers import Site

FETCH = """
for (const url of process.argv.slice(1))
  console.log(await fetch(url).then((answer) => answer.text(), (error) => error.cause.message))
"""


def node(proxy, script, *arguments, preload=NODE_PRELOAD, **extra):
    env = os.environ | proxy_environment(proxy.port, {}, preload) | extra
    command = [need("node"), "--input-type=module", "-e", script, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.stderr == ""
    return done.stdout.splitlines()


def test_nodes_fetch_takes_the_proxy_but_not_to_its_own_servers(rig, site, secure_site, stack, echoing):
    own, proxy = stack.enter_context(Site("127.0.0.1")), rig(site.address, secure_site.address)
    urls = site.url, secure_site.url, own.url, f"http://localhost:{own.port}", echoing.url
    lines = node(proxy, FETCH, *urls, NODE_EXTRA_CA_CERTS=secure_site.certificate)
    assert lines == ["hello"] * 4 + [f"{echoing.address}: 403 Blocked by the sandbox"]
    assert proxy.reached == [site.server_address, secure_site.server_address]


@pytest.mark.parametrize(("host", "said"), [("app.example.com", "hello"), ("other.example.com", "altnames")])
def test_nodes_fetch_still_checks_the_certificate(rig, secure_site, dns, host, said):
    dns.names[host] = [secure_site.host]
    url = f"https://{host}:{secure_site.port}"
    assert (
        said
        in node(rig(host, secure_site.address), FETCH, url, NODE_EXTRA_CA_CERTS=secure_site.certificate)[0]
    )


def test_the_preload_may_lie_under_an_odd_name(rig, tmp_path):
    odd = shutil.copy(NODE_PRELOAD, tmp_path / 'a "b" c.cjs')
    assert node(rig(), "console.log(1)", preload=str(odd)) == ["1"]


@pytest.mark.parametrize(("runtime", "reads"), [("deno", "false"), ("other", "true")])
def test_the_preload_reads_no_variable_under_deno_which_would_refuse(rig, runtime, reads):
    script = f"""
        process.versions.{runtime} = "2"; let read = false;
        process.env = new Proxy({{}}, {{get: (_, name) => void (read ||= name === "https_proxy")}});
        await import(process.argv[1]); console.log(String(read))
    """
    assert node(rig(), script, NODE_PRELOAD, preload=None) == [reads]


def test_the_users_own_options_are_kept():
    variables = proxy_environment(1, {"NODE_OPTIONS": "--no-warnings", "MAVEN_OPTS": "-Xmx1g"}, "/p.cjs")
    assert variables["NODE_OPTIONS"] == '--no-warnings --require "/p.cjs"'
    assert variables["MAVEN_OPTS"].startswith("-Xmx1g -D")


def test_nothing_heavy_is_imported_before_the_first_connection():
    script = "import sys, sandbox.network; print({'h11', 'ipaddress', 'ssl', 'base64'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
