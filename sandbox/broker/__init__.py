"""The broker: a process that makes system calls for commands, on every Linux backend.

A seccomp filter stops a command at each call in `syscall_table`. The broker checks the call, makes it on
pinned descriptors, and hands back the result. `start` forks it, and `serve` is its loop.

Another thread can change a path or a descriptor after a check. So the broker lets the kernel continue a call
only where that cannot matter: the arguments are all in registers, or Landlock refuses every other meaning.
"""
