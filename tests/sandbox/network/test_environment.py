import subprocess
import sys

from sandbox.network.environment import proxy_environment


def test_tools_get_settings_of_their_own_only_where_no_broker_runs():
    given = {"RES_OPTIONS": "edns0", "MAVEN_OPTS": "-Xmx1g"}
    with_broker, without = (proxy_environment(1, given, broker=broker) for broker in (True, False))
    assert with_broker["RES_OPTIONS"] == "edns0 ndots:0 use-vc"
    assert not {"MAVEN_OPTS", "GRADLE_OPTS", "NODE_OPTIONS"} & with_broker.keys()
    assert without["MAVEN_OPTS"].startswith("-Xmx1g -D")


def test_nothing_heavy_is_imported_before_the_first_connection():
    heavy = "{'h11', 'ipaddress', 'ssl', 'base64', 'socket'} & set(sys.modules)"
    script = f"import sys, sandbox.network.gateway; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
