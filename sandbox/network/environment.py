"""The variables by which tools find the proxy. They are a convenience: the kernel closes every other way."""

import os
from collections.abc import Mapping

NODE_PRELOAD = os.path.join(os.path.dirname(os.path.abspath(__file__)), "node-proxy.cjs")

# The sandbox's own servers. The rest of 127/8 is left to the proxy, where it means the host's.
_DIRECT = "localhost,127.0.0.1,::1,0.0.0.0"


def proxy_environment(
    port: int, environ: Mapping[str, str] | None = None, preload: str | None = None
) -> dict[str, str]:
    """What to lay over `environ`, whose own options are kept.

    `preload` is where commands can read NODE_PRELOAD. Node does not start if they cannot.
    """
    url = f"http://127.0.0.1:{port}"
    # Not socks5:// in all_proxy: Python's httpx then refuses to start without an extra package.
    common = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": _DIRECT}
    variables = common | {name.upper(): value for name, value in common.items()}
    variables["CARGO_HTTP_PROXY"] = url  # wins over a proxy in cargo's or git's settings

    # Not JAVA_TOOL_OPTIONS: every JVM would announce it on stderr.
    java = " ".join(f"-D{s}.proxyHost=127.0.0.1 -D{s}.proxyPort={port}" for s in ("http", "https"))
    options = {"MAVEN_OPTS": f"{java} -Daether.connector.http.useSystemProperties=true", "GRADLE_OPTS": java}
    if preload:
        quoted = preload.replace("\\", "\\\\").replace('"', '\\"')
        options["NODE_OPTIONS"] = f'--require "{quoted}"'
    for name, value in options.items():
        variables[name] = f"{(environ or {}).get(name, '')} {value}".lstrip()
    return variables
