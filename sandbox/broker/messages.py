"""What a broker and the agent say to each other."""

WROTE, MADE, REMOVED, MOVED = "wmrv"  # how a note of a change begins; the last three are about folders
