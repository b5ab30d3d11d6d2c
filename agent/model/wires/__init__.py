"""The APIs that models are spoken to in. A wire encodes requests and decodes replies, and does no I/O.

Threads are stored as Responses items whatever the wire. To add a wire, subclass `Wire` and `Decoder`, and
list it here and under `wire_api` in agent/config/schema.py.
"""

from agent.model.wires.base import Wire
from agent.model.wires.chat import ChatWire
from agent.model.wires.messages import MessagesWire
from agent.model.wires.responses import ResponsesWire

WIRES: dict[str, type[Wire]] = {"responses": ResponsesWire, "chat": ChatWire, "messages": MessagesWire}
