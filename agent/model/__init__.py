"""The model's side: which provider to use, and a streaming, stateless Responses client for it."""

from agent.model.client import Client
from agent.model.errors import Aborted, ContextOverflow, ModelError, NoModel
from agent.model.provider import Provider
from agent.model.providers import resolve
from agent.model.stream import Response

__all__ = ["Aborted", "Client", "ContextOverflow", "ModelError", "NoModel", "Provider", "Response", "resolve"]
