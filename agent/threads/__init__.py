"""What is stored of a thread: its history and its audit record, and the way to its undo."""
