"""Decides what is allowed. Starts nothing."""

from policies.permissions import (
    ApprovalPolicy,
    Credential,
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
    "Credential",
    "Enforcement",
    "Environment",
    "Grant",
    "Limits",
    "Mode",
    "Network",
    "Permissions",
    "PolicyError",
]
