"""How a broker tells the agent of each change: one of these letters, and then the path."""

WROTE = "w"  # a file was made, written or removed
MADE, REMOVED = "m", "r"  # a folder
MOVED = "v"  # a folder; its new path follows, after a NUL
EXCHANGED = "x"  # two paths, with a NUL between them, have traded what they held
