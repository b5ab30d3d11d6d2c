"""Exit codes."""

DONE, FAILED, USAGE, NO_SANDBOX, LIMIT, OFF_SCHEMA, DENIED = range(7)
TIMED_OUT = 124
NOT_CONFINED = 125  # of `agent sandbox`, whose other codes are its command's
SIGNALLED = 128
