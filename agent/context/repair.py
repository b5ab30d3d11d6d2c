"""Finds a history that the provider accepts, after it has refused one.

Errors seldom say which item is at fault, and each server words them differently, so this goes by trial.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from agent.context.briefing import TOPICS
from agent.events import Emit, Notice, Retrying, Usage
from agent.items import Json, arguments_of, is_call, is_output, message, note, parse_object, portable
from agent.model import Client, ContextOverflow, Flagged, ModelError, Rejected
from agent.model.payload import encode
from agent.threads.log import Entry, Thread

LEFT_OUT = "[Left out, because the provider refused it.]"
_Result = TypeVar("_Result")


class TooLong(ContextOverflow):
    """The provider takes each item, but rejects them together without saying that they are too many."""


class Repair(NamedTuple):
    thread: Thread
    client: Client
    emit: Emit
    on_usage: Callable[[Usage], None]

    def send(self, request: Callable[[list[Entry]], _Result]) -> _Result:
        """Makes the request with the thread's history, less any part that the provider refuses.

        An item is dropped for a rejection only once the provider has accepted a request without it.
        """
        while True:
            entries = self.thread.entries()
            try:
                return request(entries)
            except Flagged as error:  # a usage policy is never probed: the turn ends
                if new := unanswered(entries):
                    self.adopt(without(entries, new), "what came after the last answer", error)
                raise
            except Rejected as error:
                if error.parameter and not error.parameter.startswith(("input", "messages")):
                    raise
                for loss, simpler in simplified(entries):
                    try:
                        result = request(simpler)
                    except Rejected:
                        continue  # that was not the cause, or not the only one
                    self.adopt(simpler, loss, error)
                    return result
                self._drop_refused(without_reasoning(entries), error)

    def adopt(self, entries: list[Entry], loss: str, error: ModelError) -> None:
        self.emit(Notice(f"{error}\nThe thread goes on without {loss}."))
        self.thread.remember(counted=None)
        self.thread.restart(self.thread.instructions, self.thread.tools, entries)

    def _drop_refused(self, entries: list[Entry], error: Rejected) -> None:
        """Raises `error` if no item is at fault, or if the one at fault is the request to act on."""
        place = find_refused(entries, self._accepts)
        if place is None or (kept := without(entries, {place})) == entries:
            raise error
        if self._accepts(only(entries, place)):
            raise TooLong(str(error))
        self.adopt(kept, describe(entries[place]), error)
        later = {kind for kind, _ in entries[place + 1 :]}
        if entries[place][0] == "user" and not later & {"model", "user", "summary"}:
            raise error

    def _accepts(self, entries: list[Entry]) -> bool:
        items = [*(item for _, item in entries), note("This request only tests the connection. Answer: OK")]
        try:
            response = self.client.respond(
                self.thread.instructions,
                self.thread.tools,
                items,
                on_retry=lambda why: self.emit(Retrying(why)),
            )
        except Rejected:
            return False
        except ContextOverflow:
            return True  # a server checks a request's form before its length
        self.on_usage(response.usage)
        return True


def simplified(entries: list[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    """Histories without the usual causes, the smaller loss first, each with what it lacks."""
    if (plain := without_reasoning(entries)) != entries:
        yield "its earlier reasoning, and with any malformed call mended", plain
    if (text := without_images(plain)) != plain:
        yield "its images", text


def without_reasoning(entries: list[Entry]) -> list[Entry]:
    items = portable([item for _, item in entries], same_provider=True)
    return [(kind, _well_formed(item)) for (kind, _), item in zip(entries, items, strict=True) if item]


def without_images(entries: list[Entry]) -> list[Entry]:
    def text_only(item: Json) -> Json:
        field, blank = "output" if is_output(item) else "content", {"type": "input_text", "text": LEFT_OUT}
        if not isinstance(parts := item.get(field), list):
            return item
        return item | {field: [blank if part.get("type") == "input_image" else part for part in parts]}

    return [(kind, text_only(item)) for kind, item in entries]


def find_refused(entries: list[Entry], accepts: Callable[[list[Entry]], bool]) -> int | None:
    """The place of the first item that is refused, by bisection. None if the history is not at fault."""
    suspects = _suspects(entries)
    if len(suspects) < 2 or accepts(entries) or not accepts(without(entries, set(suspects))):
        return None
    accepted, refused = 0, len(suspects)  # how many of them a request keeps
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if accepts(without(entries, set(suspects[middle:]))):
            accepted = middle
        else:
            refused = middle
    return suspects[accepted]


def only(entries: list[Entry], place: int) -> list[Entry]:
    """The briefing and that item, with its call if it is an output."""
    call_id = entries[place][1].get("call_id")
    calls = {n for n, (_, item) in enumerate(entries) if is_call(item) and item["call_id"] == call_id}
    return without(entries, {*_suspects(entries)} - {place, *calls})


def unanswered(entries: list[Entry]) -> set[int]:
    """The places of what was added since the model last answered, less the briefing."""
    start = max((place + 1 for place, (kind, _) in enumerate(entries) if kind == "model"), default=0)
    return {place for place in range(start, len(entries)) if entries[place][0] in ("user", "output", "note")}


def without(entries: list[Entry], places: set[int]) -> list[Entry]:
    """Each of those items gives way to a few words. A call goes altogether, with its output."""
    kept: list[Entry] = []
    dropped: set[str] = set()
    for place, (kind, item) in enumerate(entries):
        if is_output(item) and item["call_id"] in dropped:
            dropped.remove(item["call_id"])
        elif place not in places:
            kept.append((kind, item))
        elif is_call(item):
            dropped.add(item["call_id"])
        elif is_output(item):
            kept.append((kind, item | {"output": LEFT_OUT}))
        elif kind == "model":
            kept.append((kind, {"type": "message", "role": "assistant", "content": LEFT_OUT}))
        else:
            kept.append((kind, message("user", LEFT_OUT)))
    # Some models refuse a request that ends with their own words.
    return [*kept, ("note", note(LEFT_OUT))] if kept and kept[-1][0] == "model" else kept


def describe(entry: Entry) -> str:
    kind, item = entry
    if is_call(item):
        return "a call and its output"
    known = {"user": "a message of yours", "output": "a call's output", "model": "an answer"}
    return known.get(kind, f"a {kind}")


def _suspects(entries: list[Entry]) -> list[int]:
    """The briefing is never left out, since it holds the permissions."""
    return [place for place, (kind, _) in enumerate(entries) if kind not in TOPICS]


def _well_formed(item: Json) -> Json:
    if item.get("type") == "function_call" and parse_object(item["arguments"]) is None:
        return item | {"arguments": encode(arguments_of(item)).decode()}
    return item
