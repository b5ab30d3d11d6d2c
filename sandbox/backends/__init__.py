"""One way to confine for each kind of machine. `base` is the interface, and `registry` picks one."""
