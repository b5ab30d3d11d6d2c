"""The only way out of the sandbox: an egress proxy and port forwards, run on the trusted side."""

from sandbox.network.environment import NODE_PRELOAD, proxy_environment
from sandbox.network.gateway import Gateway

__all__ = ["NODE_PRELOAD", "Gateway", "proxy_environment"]
