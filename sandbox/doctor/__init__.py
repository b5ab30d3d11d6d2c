"""Tries each protection on this machine. Enforces nothing."""
