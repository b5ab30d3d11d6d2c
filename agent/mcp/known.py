"""The tools that each server listed last time, so that a thread can begin before its servers have."""

import json
import os
from hashlib import sha256

from agent.config import Settings, store
from agent.items import Json
from agent.mcp.spec import Table
from policies import PolicyError
from sandbox.common.log import log


class KnownTools:
    """A cache: whatever goes wrong with it, the server is asked."""

    def __init__(self, table: Table, settings: Settings) -> None:
        key = json.dumps([table, settings.project], sort_keys=True, default=repr)
        self._path = os.path.join(settings.home, "mcp-tools", f"{sha256(key.encode()).hexdigest()[:32]}.json")

    def load(self) -> list[Json] | None:
        try:
            tools = store.read_json(self._path).get("tools")
        except PolicyError as error:
            log(f"mcp: {error}")
            return None
        return tools if isinstance(tools, list) else None

    def save(self, tools: list[Json] | None) -> None:
        try:
            if tools != self.load():
                store.write_json(self._path, {"tools": tools})
        except OSError as error:
            log(f"mcp: cannot write {self._path}: {error.strerror}")
