"""One turn: ask the model, run what it calls, and repeat until it answers."""

from collections.abc import Callable
from typing import Protocol

from agent.budget import Budget
from agent.conversation import Conversation
from agent.interrupt import Interrupt, Stopped
from agent.items import Json, is_call, message, note, text_of
from agent.tools.toolbox import Toolbox

MAX_SCHEMA_RETRIES = 2


class AnswerFormat(Protocol):
    schema: Json

    def validate(self, answer: str) -> str | None:
        """What is wrong with the answer, or None."""


def run_turn(
    conversation: Conversation,
    toolbox: Toolbox,
    interrupt: Interrupt,
    budget: Budget,
    deliver_messages: Callable[[], bool],
    answer_format: AnswerFormat | None = None,
) -> str:
    """Returns the answer. `deliver_messages` appends what was queued, and says if any was the user's."""
    thread, retries, refusals = conversation.thread, 0, 0
    while True:
        interrupt.check()
        budget.take_step()
        before = conversation.usage
        response = conversation.respond(answer_format.schema if answer_format else None)
        budget.spend(conversation.usage.minus(before))

        calls = [item for item in response.items if is_call(item)]
        toolbox.fit(conversation.window)
        for output in toolbox.answer(calls) if calls else ():
            thread.append("output", output)
            thread.save()
        if deliver_messages() or calls:
            continue

        if response.incomplete:
            raise Stopped("error", f"The provider cut the answer short: {response.incomplete}.")
        answer = next((text_of(i) for i in reversed(response.items) if i.get("type") == "message"), "")
        if objection := toolbox.end_turn(answer, refusals):
            refusals += 1
            thread.append("note", note(objection))
            continue
        if not (error := answer_format and answer_format.validate(answer)):
            return answer
        if retries == MAX_SCHEMA_RETRIES:
            raise Stopped("schema", f"The answer does not fit the schema: {error}")
        retries += 1
        thread.append(
            "note", message("user", f"That does not fit the schema: {error}\nSend only valid JSON.")
        )
