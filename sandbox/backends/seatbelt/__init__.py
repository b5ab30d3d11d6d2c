"""The `seatbelt` backend: macOS's sandbox, with a profile generated from the permissions."""
