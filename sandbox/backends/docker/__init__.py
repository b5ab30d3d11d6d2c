"""The `docker` backend: one hardened container for each policy, on Docker or Podman."""
