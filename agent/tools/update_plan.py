"""`update_plan`: the model's checklist."""

from collections.abc import Callable

from agent.events import Emit, ItemCompleted, Todo, TodoList
from agent.items import Json
from agent.tools.tool import Action, Tool, field, function, new_item_id, table

_STEP = table(
    "step",
    "status",
    step=field("string"),
    status=field("string", enum=["pending", "in_progress", "completed"]),
)


class UpdatePlan(Tool):
    definition = function(
        "update_plan",
        "Replace the checklist that the user sees.",
        table("plan", plan=field("array", items=_STEP), explanation=field("string")),
    )

    def __init__(self, emit: Emit, keep: Callable[[list[Json]], None]) -> None:
        self._emit = emit
        self._keep = keep

    def prepare(self, arguments: Json) -> Action:
        return Action(lambda _: self._update(arguments), changes=False)

    def _update(self, arguments: Json) -> str:
        plan = arguments["plan"]
        self._keep(plan)
        todos = tuple(Todo(step["step"], step["status"], step["status"] == "completed") for step in plan)
        self._emit(ItemCompleted(TodoList(new_item_id(), todos, arguments.get("explanation", ""))))
        return "Plan updated."
