"""The `landlock` backend, for Linux without namespaces, and the broker that it rests on.

Only `backend`, `rights`, `filters` and `cover_plan` run in the agent. The rest runs in the launcher's
interpreter. docs/backends.md describes the design.
"""
