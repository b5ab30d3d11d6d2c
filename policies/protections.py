"""The promises of the sandbox, by name. A backend reports those that it keeps; only the user waives one."""

PROTECTIONS = {
    "write-outside": "files outside the writable folders cannot be created, changed or removed",
    "metadata-outside": "their modes, owners, times and attributes cannot be changed either",
    "hidden-paths": "credential stores and other hidden paths cannot be read",
    "protected-paths": "git's hooks and settings, and other files that run unasked, cannot be changed",
    "network": "only allowed hosts are reachable, through the proxy",
    "host-loopback": "services on the host's loopback are out of reach",
    "host-sockets": "the host's unix sockets are out of reach",
    "host-processes": "the host's processes cannot be signalled, traced or read",
    "terminal": "keystrokes cannot be pushed into the user's terminal",
    "syscalls": "system calls that attack the kernel or leave the sandbox are refused",
    "memory-limit": "commands cannot use more than the memory limit",
    "process-limit": "commands cannot start more than the process limit",
}
