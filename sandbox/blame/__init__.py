"""Turns error lines into denials. Loaded only for output that has one."""
