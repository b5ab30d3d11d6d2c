"""Layers of configuration, project trust, stored grants and the administrator's ceiling."""

from agent.config.settings import Settings, load

__all__ = ["Settings", "load"]
