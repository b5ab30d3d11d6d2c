"""From a script to the plain commands in it, or to "cannot tell"."""

from policies.commands.shell.script import Command, Script, TooComplex, parse

__all__ = ["Command", "Script", "TooComplex", "parse"]
