"""Makes a history shorter. The briefing, the user's words and the plan are kept as they are."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from agent.context.briefing import TOPICS
from agent.context.prompts import prompt
from agent.events import Usage
from agent.items import (
    CALL_TEXT,
    Json,
    clip,
    estimate_tokens,
    is_bound,
    is_call,
    is_output,
    message,
    portable,
    text_of,
)
from agent.model import Client, ContextOverflow, ModelError
from agent.text import element
from agent.threads.log import Entry, Thread

_WORK = ("model", "output", "note")  # the kinds of item that may be dropped to make a request fit
_SHORT_OUTPUT = 600
_MOST_USER_TOKENS = 20_000


class Compactor(NamedTuple):
    thread: Thread
    client: Client
    window: int
    on_retry: Callable[[str], None]
    on_usage: Callable[[Usage], None]
    portable: bool  # never use the provider's route, whose result only it can read

    def compact(self, entries: list[Entry], too_long: type[ModelError] = ContextOverflow) -> list[Entry]:
        """What follows the briefing in the new history."""
        said = _users_words(entries, min(_MOST_USER_TOKENS, self.window // 5))
        overflow: ModelError = ContextOverflow(
            "The instructions and your messages alone do not fit the model's context."
        )
        for items in _ever_shorter(entries, said):
            try:
                if not self.portable and (output := self._by_provider(items)):
                    return _from_provider(output, entries, said) + _plan(self.thread)
                return [*said, ("summary", self._summary(items)), *_plan(self.thread)]
            except (ContextOverflow, too_long) as error:
                overflow = error
        raise overflow

    def _by_provider(self, items: list[Json]) -> list[Json]:
        thread = self.thread
        if response := self.client.compact(thread.instructions, thread.tools, items, on_retry=self.on_retry):
            self.on_usage(response.usage)
        return response.items if response else []

    def _summary(self, items: list[Json]) -> Json:
        # With the thread's tools the prompt cache still holds. A model that calls one is asked again without.
        for tools, history in (self.thread.tools, items), ([], list(_without_calls(items))):
            request = [*history, message("user", prompt("summary"))]
            response = self.client.respond(self.thread.instructions, tools, request, on_retry=self.on_retry)
            self.on_usage(response.usage)
            if text := "\n".join(text_of(i) for i in response.items if i.get("type") == "message").strip():
                lead = "The conversation was shortened. This is your own summary of it; go on from here.\n"
                return message("user", lead + element("summary", text))
        raise ModelError(
            "The model gave no summary, so the thread was not compacted. Try again, or start a new one."
        )


def _without_calls(items: list[Json]) -> Iterator[Json]:
    """The same in words. Some servers refuse a call to a tool that the request does not declare."""
    for item in filter(None, portable(items, same_provider=True)):
        if is_call(item):
            yield message("user", element("your_call", f"{item['name']} {item[CALL_TEXT[item['type']]]}"))
        else:
            yield message("user", element("output", text_of(item, "output"))) if is_output(item) else item


def _from_provider(output: list[Json], entries: list[Entry], said: list[Entry]) -> list[Entry]:
    """The provider's list in its order, less our old briefing, and with any of the user's words it lost."""
    kinds = {text_of(item): kind for kind, item in entries if kind not in ("model", "output")}
    result = [(kinds.get(text_of(item), "summary") if "role" in item else "summary", item) for item in output]
    present = {text_of(item) for kind, item in result if kind == "user"}
    lost = [entry for entry in said if text_of(entry[1]) not in present]
    return lost + [(kind, item) for kind, item in result if kind not in (*TOPICS, "plan")]


def _plan(thread: Thread) -> list[Entry]:
    steps = "\n".join(f"[{step['status']}] {step['step']}" for step in thread.state.get("plan", ()))
    return [("plan", message("user", element("plan", steps)))] if steps else []


def _users_words(entries: list[Entry], budget: int) -> list[Entry]:
    """The newest message whole, the first (the task) at least in part, and as many between as fit."""
    said = [entry for entry in entries if entry[0] == "user"]
    if len(said) < 2:
        return said
    first, kept = said[0], [said[-1]]
    if estimate_tokens(first[1]) > budget:
        first = ("user", message("user", clip(text_of(first[1]), budget * 3)))
    for entry in reversed(said[1:-1]):
        if (size := estimate_tokens(entry[1])) <= budget:
            budget -= size
            kept.append(entry)
    return [first, *reversed(kept)]


def _ever_shorter(entries: list[Entry], said: list[Entry]) -> Iterator[list[Json]]:
    """The history; then with short outputs; then with half of the work each time, in whole call pairs."""
    yield [item for _, item in entries]
    fixed = [item for kind, item in entries if kind not in (*_WORK, "user")] + [item for _, item in said]
    work = [(kind, _shortened(item)) for kind, item in entries if kind in _WORK and not is_bound(item)]
    starts = [
        n for n, (kind, _) in enumerate(work) if kind == "model" and (not n or work[n - 1][0] != "model")
    ]
    while starts:
        yield fixed + [item for _, item in work[starts[0] :]]
        starts = starts[(len(starts) + 1) // 2 :]
    yield fixed


def _shortened(item: Json) -> Json:
    return item | {"output": clip(text_of(item, "output"), _SHORT_OUTPUT)} if is_output(item) else item
