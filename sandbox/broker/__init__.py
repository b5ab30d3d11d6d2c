"""The broker: a process that makes system calls for commands, on every Linux backend.

A seccomp filter stops a command at each call in `syscall_table`. The broker checks the call, makes it on
pinned descriptors, and hands back the result. `start` forks it, and `serve` is its loop.
"""
