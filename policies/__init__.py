"""Decides what is allowed. Starts nothing."""

from policies.permissions import (
    ApprovalPolicy,
    Enforcement,
    Environment,
    Grant,
    Limits,
    Mode,
    Network,
    Permissions,
    PolicyError,
)

__all__ = [
    "ApprovalPolicy",
    "Enforcement",
    "Environment",
    "Grant",
    "Limits",
    "Mode",
    "Network",
    "Permissions",
    "PolicyError",
]
