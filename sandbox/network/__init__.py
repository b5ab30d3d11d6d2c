"""The only way out of the sandbox: an egress proxy and port forwards, run on the trusted side."""
