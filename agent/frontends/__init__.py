"""The ways to drive a session. All read one event stream."""
