"""The model's side: which provider to use, and a streaming, stateless client for it."""

from agent.model.client import Client
from agent.model.errors import Aborted, ContextOverflow, Flagged, ModelError, NoModel, Rejected
from agent.model.provider import Provider
from agent.model.providers import resolve
from agent.model.servers import check_model, list_models
from agent.model.wires.base import Response

__all__ = [
    "Aborted",
    "Client",
    "ContextOverflow",
    "Flagged",
    "ModelError",
    "NoModel",
    "Provider",
    "Rejected",
    "Response",
    "check_model",
    "list_models",
    "resolve",
]
