"""Turns a command's error lines into denials. Enforces nothing."""
