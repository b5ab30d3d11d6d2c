"""Linux's interfaces: Landlock, seccomp, raw system calls, and the tag that marks a command's processes."""
