"""The `linux` backend: namespaces, with Landlock, seccomp and the broker inside them."""
