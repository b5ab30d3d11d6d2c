"""The `linux` backend, and the kernel interfaces that it shares with the `landlock` backend.

Only `backend`, `plan` and `filters` run on the trusted side. The rest runs in the launcher's interpreter,
and imports nothing but the standard library.
"""
