"""Whether a command runs, asks or is refused. Start with `decision`."""
