"""The `landlock` backend, for Linux without namespaces: Landlock, seccomp and the broker."""
