"""The APIs that models are spoken to in. A wire encodes requests and decodes replies, and does no I/O.

Threads are stored as Responses items whatever the wire. To add a wire:

1. Subclass `Wire`, `Decoder` and `History` in a module here.
2. List it below, and under `wire_api` in agent/config/schema.py.
3. If its key goes in a header of its own, add that in agent/model/provider.py.
4. For a provider that should work with no configuration, add a row to agent/model/providers.py.
"""

from agent.model.wires.base import Wire
from agent.model.wires.chat import ChatWire
from agent.model.wires.messages import MessagesWire
from agent.model.wires.responses import ResponsesWire

WIRES: dict[str, type[Wire]] = {"responses": ResponsesWire, "chat": ChatWire, "messages": MessagesWire}
