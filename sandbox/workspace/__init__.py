"""Finds what to hide and protect in the writable folders, and quarantines what a command plants there."""

from sandbox.workspace.watch import Watch

__all__ = ["Watch"]
