"""An open thread. `core.Session` runs its turns, each other module is one part, and `assembly` wires them."""

from agent.session.assembly import open_session
from agent.session.core import Session

__all__ = ["Session", "open_session"]
