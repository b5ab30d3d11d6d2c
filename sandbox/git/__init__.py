"""Reads git's files without running git. Commands can write most of them, so all input is untrusted."""
