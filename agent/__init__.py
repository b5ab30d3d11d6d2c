"""The loop and the front ends."""
