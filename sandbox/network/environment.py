"""The variables by which tools find the proxy. They are a convenience: the kernel closes every other way."""

from collections.abc import Mapping

PROXY_PORT = 31280  # where a broker runs. Nothing listens there: the broker hands such connections over.

# The sandbox's own servers. The rest of 127/8 is left to the proxy, where it means the host's.
_DIRECT = "localhost,127.0.0.1,::1,0.0.0.0"


def proxy_environment(port: int, environ: Mapping[str, str], *, broker: bool) -> dict[str, str]:
    """What to lay over `environ`, whose own options are kept. With a `broker`, no tool needs the proxy."""
    url = f"http://127.0.0.1:{port}"
    # Not socks5:// in all_proxy: Python's httpx then refuses to start without an extra package.
    common = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": _DIRECT}
    variables = common | {name.upper(): value for name, value in common.items()}
    variables["CARGO_HTTP_PROXY"] = url  # wins over a proxy in cargo's or git's settings
    if broker:
        # The broker answers for every name, so the name itself must be tried before any search domain.
        # By TCP, as there may be no UDP.
        options = {"RES_OPTIONS": "ndots:0 use-vc"}
    else:
        variables["NODE_USE_ENV_PROXY"] = "1"
        # Not JAVA_TOOL_OPTIONS: every JVM would announce it on stderr.
        java = " ".join(f"-D{s}.proxyHost=127.0.0.1 -D{s}.proxyPort={port}" for s in ("http", "https"))
        options = {
            "MAVEN_OPTS": f"{java} -Daether.connector.http.useSystemProperties=true",
            "GRADLE_OPTS": java,
        }
    for name, value in options.items():
        variables[name] = f"{environ.get(name, '')} {value}".lstrip()
    return variables
