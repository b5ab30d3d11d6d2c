"""Keeps commands from writing what would run outside the sandbox unasked."""
