"""What is stored of a thread: its history, its audit record and its checkpoints."""
