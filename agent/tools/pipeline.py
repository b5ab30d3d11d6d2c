"""The path of every tool call: prepare, authorize, execute. No tool asks for its own approval."""

from agent.approvals import Refused
from agent.context.items import Json, Output
from agent.tools.tool import Action, Context, Tool
from policies import Grant


def run(context: Context, tool: Tool, arguments: Json) -> Output:
    """Raises Refused if the policy or the user says no, and ToolError if the call cannot be carried out."""
    step: Action | Output = tool.prepare(arguments)
    while isinstance(step, Action):
        grants = _authorize(context, step)
        if step.changes:
            context.before_change()
        context.interrupt.check()
        step = step.execute(grants)
    return step


def _authorize(context: Context, action: Action) -> tuple[Grant, ...]:
    """The grants that hold for this action alone."""
    if not (approval := action.approval):
        return ()
    try:
        return context.approvals.settle(approval.decision, approval.question, may_last=approval.may_last)
    except Refused as refusal:
        raise Refused(action.declined(str(refusal))) from None
