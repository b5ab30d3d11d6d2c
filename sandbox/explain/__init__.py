"""Turns a command's error lines into denials. Enforces nothing.

The kernel does not say why a call failed. So an error line only nominates a path or a port; it is a denial
if the policy blocks it and the same attempt would have worked outside.
"""
