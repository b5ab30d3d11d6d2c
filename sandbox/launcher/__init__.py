"""The confined side: a small process that is confined once and then spawns every command.

Standard library only, on Linux and macOS. Everything is imported before confinement.
"""
