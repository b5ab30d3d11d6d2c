"""Starts our own child interpreters, and frames the messages between them and the agent."""
