"""Lets git inside fetch, push and sign, while the user's logins and keys stay outside.

`routing` has git start `client`, which is confined like any command and calls the proxy. `service`
answers there. It trusts nothing that it is sent: addresses, keys and programs come from `user_git`.
"""

from collections.abc import Callable
from typing import NamedTuple

from policies.permissions import Permissions
from sandbox.values import GitRequest


class Owner(NamedTuple):
    """What the service needs of the sandbox that it serves."""

    permissions: Callable[[], Permissions]
    ask: Callable[[GitRequest], bool] | None
    record: Callable[[GitRequest], None] | None
    token: str  # known only inside: on macOS, every program can connect to the proxy
