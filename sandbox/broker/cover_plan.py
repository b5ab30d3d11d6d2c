"""The agent's side of `cover`."""

from policies.permissions import Permissions
from sandbox.broker.filters import socket_rules
from sandbox.linux.filters import base_rules, compiled


def cover_plan(permissions: Permissions) -> tuple[bytes, bytes]:
    return compiled(socket_rules(), permissions.agent_home), compiled(base_rules(), permissions.agent_home)
