"""One turn: ask the model, run what it calls, and repeat until it answers."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from agent.context.items import Json, is_call, message, text_of
from agent.conversation import Conversation
from agent.interrupt import Interrupt, Stopped
from agent.tools.toolbox import Toolbox

MAX_MENDS = 2


class Terms(NamedTuple):
    """What a turn may spend, and what its answer must be."""

    max_steps: int | None = None
    max_tokens: int | None = None
    schema: Json | None = None
    find_fault: Callable[[str], str | None] = lambda answer: None


def run_turn(
    conversation: Conversation,
    toolbox: Toolbox,
    interrupt: Interrupt,
    take_news: Callable[[], bool],
    terms: Terms,
) -> str:
    """Returns the answer. `take_news` appends what came in meanwhile, and says if the user spoke."""
    thread, steps, tokens, mends = conversation.thread, itertools.count(), 0, 0
    while True:
        interrupt.check()
        if next(steps) == terms.max_steps:
            raise Stopped("limit", f"The limit of {terms.max_steps} steps was reached (--max-steps).")
        if terms.max_tokens and tokens >= terms.max_tokens:
            raise Stopped("limit", f"The limit of {terms.max_tokens} tokens was reached (--max-tokens).")

        response = conversation.respond(terms.schema)
        tokens += response.usage.input_tokens + response.usage.output_tokens

        calls = [item for item in response.items if is_call(item)]
        toolbox.fit(conversation.window)
        for output in toolbox.answer(calls) if calls else ():
            thread.append("output", output)
            thread.save()
        if take_news() or calls:
            continue

        if response.incomplete:
            raise Stopped("error", f"The provider cut the answer short: {response.incomplete}.")
        answer = next((text_of(i) for i in reversed(response.items) if i.get("type") == "message"), "")
        if not (fault := terms.find_fault(answer)):
            return answer
        if mends == MAX_MENDS:
            raise Stopped("schema", f"The answer does not fit the schema: {fault}")
        mends += 1
        thread.append(
            "note", message("user", f"That does not fit the schema: {fault}\nSend only the mended JSON.")
        )
