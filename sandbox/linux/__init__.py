"""The `linux` backend, and the kernel interfaces that it shares with the `landlock` backend.

`mounter`, `keeper`, `view`, `landlock`, `seccomp` and `syscalls` run in the launcher's interpreter, and
import nothing but the standard library. The rest prepares their plan, on the trusted side.
"""
