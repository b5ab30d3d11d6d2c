"""A typed Python function of the library's caller, as a tool. It runs in their process, unconfined."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_json

from agent.events import FunctionCall, ItemCompleted, ItemStarted, Question
from agent.items import Json, clip
from agent.tools.tool import Action, Approval, Context, Tool, ToolError, function, new_item_id
from agent.tools.toolbox import MAX_OUTPUT_BYTES
from policies.commands.decision import decide_tool


class FunctionTool(Tool):
    def __init__(self, context: Context, target: Callable[..., object]) -> None:
        name = getattr(target, "__name__", "")
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise TypeError(f"{target!r} cannot be a tool. Pass a function with a name of up to 64 letters.")
        hints, parameters = get_type_hints(target, include_extras=True), inspect.signature(target).parameters
        fields: dict[str, Any] = {}
        for key, parameter in parameters.items():
            if key not in hints or parameter.kind not in (
                parameter.POSITIONAL_OR_KEYWORD,
                parameter.KEYWORD_ONLY,
            ):
                raise TypeError(f"The tool {name}: give `{key}` a type, and let it be passed by name.")
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under another name, so that a parameter may be called `schema`, `copy` or `_id`.
            fields[f"field_{key}"] = hints[key], Field(default, alias=key)
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        self._context, self._target, self._name = context, target, name
        self.definition = function(name, inspect.getdoc(target) or "", self._arguments.model_json_schema())

    def check(self, arguments: Json) -> Json:
        return arguments  # `prepare` validates them

    def prepare(self, arguments: Json) -> Action:
        try:
            values = {
                key.removeprefix("field_"): value for key, value in self._arguments.model_validate(arguments)
            }
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
            raise ToolError(clip("; ".join(problems), 2000)) from None
        context, item = self._context, FunctionCall(new_item_id(), self._name, arguments)
        # No sandbox holds it, so it runs unasked only where commands may change things unasked.
        unasked = not context.approvals.held_read_only and context.approvals.policy != "untrusted"
        decision = decide_tool(self._name, unasked, context.box.permissions, context.approvals.policy)
        subject = f"{self._name} {json.dumps(arguments, ensure_ascii=False, indent=2)}"

        def declined(reason: str) -> str:
            context.emit(ItemCompleted(item._replace(result=reason, status="declined")))
            return reason

        approval = Approval(decision, Question("function", subject, "", item_id=item.id))
        return Action(lambda _: self._call(item, values), approval, declined=declined)

    def _call(self, item: FunctionCall, values: dict[str, Any]) -> str:
        emit = self._context.emit
        emit(ItemStarted(item))
        try:
            result = self._target(**values)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except ToolError as error:
            emit(ItemCompleted(item._replace(result=str(error), status="failed")))
            raise
        text = result if isinstance(result, str) else to_json(result).decode()
        redact = self._context.box.redact or str
        text = clip(redact(text), MAX_OUTPUT_BYTES)  # in this order, so that no secret is cut in two
        emit(ItemCompleted(item._replace(result=text, status="completed")))
        return text
