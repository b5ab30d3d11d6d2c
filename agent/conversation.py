"""A thread with a model: briefs it, sends it, compacts it when it outgrows the window, and repairs it."""

import json
from collections.abc import Callable

from agent.config import Settings
from agent.context import repair
from agent.context.briefing import TOPICS, Briefing
from agent.context.compaction import Compactor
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
from agent.items import Json, estimate_tokens, is_bound, is_call, note, portable, text_of
from agent.model import Client, ContextOverflow, ModelError, Provider, Rejected, Response
from agent.threads.log import Entry, Thread

_COMPACT_AT = 0.9  # of the window, unless model_auto_compact_token_limit says less
_MAX_EMPTY = 3  # responses in a row with neither a call nor an answer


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
        self._repair = repair.Repair(thread, client, emit, self.count)
        self._adopt()

    def brief(self) -> None:
        """Appends whatever the model has not been told: permissions, instructions, the directory."""
        latest = self.thread.latest
        for topic, item in self.briefing.news({t: text_of(latest[t]) for t in TOPICS if t in latest}):
            self.thread.append(topic, item)

    def respond(self, schema: Json | None = None) -> Response:
        """One step: calls, an answer, or a response cut short. It is on disk before any call in it runs."""
        for attempt in range(_MAX_EMPTY):
            if attempt:
                self._emit(Retrying("The model's response held neither a call nor an answer; asking again"))
                self.thread.append(
                    "note", note("You sent no call and no answer. Go on, or give your answer.")
                )
            response = self._send_what_fits(schema)
            items = response.items if any(map(_says_something, response.items)) else []
            self.thread.append("model", *items)
            if counted := response.usage.input_tokens + response.usage.output_tokens:
                self.thread.remember(counted=[len(self.thread.items), counted])
            for item in filter(None, map(_shown, items)):
                self._emit(ItemCompleted(item))
            self.count(response.usage)
            self.thread.save()
            if response.incomplete or any(_says_something(i) and not _is_preamble(i) for i in items):
                return response
        raise ModelError(
            f"The model sent neither a call nor an answer, {_MAX_EMPTY} times. Try another model."
        )

    def compact(self, *, portable: bool = False) -> None:
        """A `portable` summary is in words, which any model can read."""
        thread = self.thread
        if not thread.latest.keys() & {"user", "model"}:
            return
        before = self.tokens()
        self._emit(Notice("Compacting the thread…", "info"))
        compactor = Compactor(thread, self.client, self.window, self._retrying, self.count, portable)
        try:
            kept = self._repair.send(compactor.compact)
        except repair.TooLong:
            kept = compactor.compact(thread.entries(), too_long=Rejected)
        self._restart([*self.briefing.news({}), *kept])
        self._compacted_to = self.tokens()
        self._emit(self.status())
        thread.save()
        self._emit(Notice(f"Compacted from about {before:,} to {self._compacted_to:,} tokens.", "info"))

    def is_sealed_against(self, provider: Provider) -> bool:
        """Whether the thread holds a summary that `provider` could not read."""
        return not self._is_same(provider) and any(i.get("type") == "compaction" for i in self.thread.items)

    def refresh_tools(self) -> None:
        if self._tools() != self.thread.tools:
            self._restart([entry for entry in self.thread.entries() if not is_bound(entry[1])])

    def count(self, usage: Usage) -> None:
        self.usage = self.usage.plus(usage)
        self.thread.remember(usage=list(self.usage))
        self._emit(self.status())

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

    def _send_what_fits(self, schema: Json | None) -> Response:
        thread, limit = self.thread, min(self._limit or self.window, int(self.window * _COMPACT_AT))
        # What compaction cannot shrink must not be compacted again at every step.
        if self.tokens() > max(limit, self._compacted_to * 1.25) and "model" in thread.latest:
            self.compact()
        try:
            return self._send(schema)
        except ContextOverflow as overflow:
            self.window = overflow.window or self.window
            entries = self.thread.entries()
            if overflow.status == 413 and (text := repair.without_images(entries)) != entries:
                self._repair.adopt(
                    repair.without_reasoning(text), "its images", overflow
                )  # many bytes, few tokens
                return self._send_what_fits(schema)
            if "model" not in thread.latest and thread.kinds.count("user") < 2:
                raise
            self.compact()
            return self._send(schema)

    def _send(self, schema: Json | None) -> Response:
        thread = self.thread
        self.brief()
        if schema and not self.client.wire.takes_schema:
            latest = next((kind for kind in reversed(thread.kinds) if kind in ("schema", "user")), None)
            if latest != "schema":
                wanted = (
                    f"Give your final answer to this as JSON alone, by this schema:\n{json.dumps(schema)}"
                )
                thread.append("schema", note(wanted))
        thread.save()
        return self._repair.send(
            lambda entries: self.client.respond(
                thread.instructions,
                thread.tools,
                [item for _, item in entries],
                on_delta=lambda kind, item_id, text: self._emit(Delta(item_id, kind, text)),
                on_retry=self._retrying,
                output_schema=schema,
            )
        )

    def _is_same(self, provider: Provider) -> bool:
        """Whether the thread was last sent to this provider, on this wire."""
        state = self.thread.state
        return [*state.get("model", ())[:1], state.get("wire", "responses")] == [provider.id, provider.wire]

    def _adopt(self) -> None:
        """Starts afresh if the thread is new, or was another model's."""
        thread, provider = self.thread, self.client.provider
        if (same := self._is_same(provider)) and thread.state["model"][1] == provider.model:
            return
        if self.is_sealed_against(provider):
            self._emit(Notice("Only the last provider can read its summary of this thread's early part."))
        items = portable(thread.items, same_provider=same)
        self._restart([(kind, item) for kind, item in zip(thread.kinds, items, strict=True) if item])
        thread.remember(model=[provider.id, provider.model], wire=provider.wire)

    def _restart(self, entries: list[Entry]) -> None:
        self.thread.remember(counted=None)
        self.thread.restart(self._instructions, self._tools(), entries)

    def _retrying(self, reason: str) -> None:
        self._emit(Retrying(reason))


def _says_something(item: Json) -> bool:
    return is_call(item) or (item.get("type") == "message" and bool(text_of(item).strip()))


def _is_preamble(item: Json) -> bool:
    """Words that the model marks as leading up to a call."""
    return item.get("phase") == "commentary"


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
