"""The patch envelope: text in, new file contents out. No I/O."""
