"""A thread with a model: briefs it, sends it, and compacts it when it outgrows the window."""

from collections.abc import Callable

from agent.config import Settings
from agent.context.briefing import TOPICS, Briefing
from agent.context.compaction import compact
from agent.context.items import Json, estimate_tokens, portable, text_of
from agent.events import (
    AgentMessage,
    Delta,
    Emit,
    Item,
    ItemCompleted,
    Notice,
    Reasoning,
    Retrying,
    Usage,
    UsageUpdated,
    WebSearch,
)
from agent.model import Client, ContextOverflow, Response
from agent.threads.log import Entry, Thread

_COMPACT_AT = 0.9  # of the window, unless model_auto_compact_token_limit says less


class Conversation:
    def __init__(
        self,
        thread: Thread,
        settings: Settings,
        client: Client,
        briefing: Briefing,
        *,
        tools: Callable[[], list[Json]],
        emit: Emit,
    ) -> None:
        provider = client.provider
        self.thread = thread
        self.client = client
        self.briefing = briefing
        self.window = provider.context_window
        self.usage = Usage(*thread.state.get("usage", ()))
        self._limit = settings.model_auto_compact_token_limit
        self._instructions = briefing.instructions(small=provider.dialect.small)
        self._tools = tools
        self._emit = emit
        self._compacted_to = 0
        self._adopt()

    def brief(self) -> None:
        """Appends whatever the model has not been told: permissions, instructions, the directory."""
        latest = self.thread.latest
        for topic, item in self.briefing.news({t: text_of(latest[t]) for t in TOPICS if t in latest}):
            self.thread.append(topic, item)

    def respond(self, schema: Json | None = None) -> Response:
        """One step. The response is on disk before any call in it runs."""
        limit = min(self._limit or self.window, int(self.window * _COMPACT_AT))
        # What compaction cannot shrink must not be compacted again at every step.
        if self.tokens() > max(limit, self._compacted_to * 1.25) and "model" in self.thread.latest:
            self.compact()
        try:
            response = self._send(schema)
        except ContextOverflow as overflow:
            self.window = overflow.window or self.window
            if "model" not in self.thread.latest and self.thread.kinds.count("user") < 2:
                raise
            self.compact()
            response = self._send(schema)
        self.thread.append("model", *response.items)
        if counted := response.usage.input_tokens + response.usage.output_tokens:
            self.thread.remember(counted=[len(self.thread.items), counted])
        for item in filter(None, map(_shown, response.items)):
            self._emit(ItemCompleted(item))
        self.count(response.usage)
        self.thread.save()
        return response

    def compact(self) -> None:
        if not self.thread.latest.keys() & {"user", "model"}:
            return
        before = self.tokens()
        self._emit(Notice("Compacting the thread…", "info"))
        kept, usage = compact(self.thread, self.client, self.window, self._retrying)
        self._restart([*self.briefing.news({}), *kept])
        self._compacted_to = self.tokens()
        self.count(usage)
        self.thread.save()
        self._emit(Notice(f"Compacted from about {before:,} to {self._compacted_to:,} tokens.", "info"))

    def refresh_tools(self) -> None:
        if self._tools() != self.thread.tools:
            self._restart(list(zip(self.thread.kinds, self.thread.items, strict=True)))

    def tokens(self) -> int:
        """The provider's last count, and an estimate for what came since."""
        thread = self.thread
        length, counted = thread.state.get("counted") or (
            0,
            estimate_tokens([thread.instructions, thread.tools]),
        )
        return int(counted) + estimate_tokens(thread.items[length:])

    def status(self) -> UsageUpdated:
        return UsageUpdated(self.usage, self.tokens(), self.window)

    def _send(self, schema: Json | None) -> Response:
        thread = self.thread
        self.brief()
        thread.save()
        return self.client.respond(
            thread.instructions,
            thread.tools,
            thread.items,
            on_delta=lambda kind, item_id, text: self._emit(Delta(item_id, kind, text)),
            on_retry=self._retrying,
            output_schema=schema,
        )

    def _adopt(self) -> None:
        """Starts afresh if the thread is new, or was another model's."""
        thread, provider, previous = self.thread, self.client.provider, self.thread.state.get("model")
        if previous == [provider.id, provider.model]:
            return
        same_provider = bool(previous) and thread.state["model"][0] == provider.id
        if not same_provider and any(item.get("type") == "compaction" for item in thread.items):
            self._emit(Notice("Only the last provider can read its summary of this thread's early part."))
        items = portable(thread.items, same_provider=same_provider)
        self._restart([(kind, item) for kind, item in zip(thread.kinds, items, strict=True) if item])
        thread.remember(model=[provider.id, provider.model])

    def _restart(self, entries: list[Entry]) -> None:
        self.thread.remember(counted=None)
        self.thread.restart(self._instructions, self._tools(), entries)

    def count(self, usage: Usage) -> None:
        self.usage = self.usage.plus(usage)
        self.thread.remember(usage=list(self.usage))
        self._emit(self.status())

    def _retrying(self, reason: str) -> None:
        self._emit(Retrying(reason))


def _shown(item: Json) -> Item | None:
    item_id = str(item.get("id") or "")
    match item.get("type"):
        case "message" if text := text_of(item):
            return AgentMessage(item_id, text)
        case "reasoning" if text := text_of(item, "summary") or text_of(item):
            return Reasoning(item_id, text)
        case "web_search_call":
            action = item.get("action") or {}
            return WebSearch(item_id, str(action.get("query") or action.get("url") or ""))
    return None
