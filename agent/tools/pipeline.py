"""The path of every tool call: prepare, authorize, execute. No tool asks for its own approval."""

from agent.approvals import Refused
from agent.events import Decided
from agent.items import Json, Output
from agent.tools.hooks import run_hooks
from agent.tools.tool import Action, Context, Tool
from policies import Grant


def run(context: Context, tool: Tool, arguments: Json) -> Output:
    """Raises Refused if a hook, the policy or the user says no, and ToolError if the call cannot be made."""
    step: Action | Output = tool.prepare(arguments)
    while isinstance(action := step, Action):
        facts = {"tool": tool.definition["name"], "arguments": arguments, "paths": action.edits}
        try:
            grants = _authorize(context, action, facts)
        except Refused as refusal:
            raise Refused(action.declined(str(refusal))) from None
        if action.changes:
            context.before_change()
        context.interrupt.check()
        step = action.execute(grants)
        if action.edits and (objection := run_hooks(context, "after_edit", facts)):
            raise Refused(f"{step}\nThe edit stands, but: {objection.text}")
    return action


def _authorize(context: Context, action: Action, facts: Json) -> tuple[Grant, ...]:
    """Returns the grants that hold for this action alone. Hooks go first, to spare the user a question."""
    approval = action.approval
    item_id, subject = (approval.question.item_id, approval.question.subject) if approval else ("", "")
    if objection := run_hooks(context, "before_tool", facts | {"subject": subject}):
        context.emit(Decided(item_id, subject or facts["tool"], "refuse", objection.text))
        raise Refused(objection.text)
    if not approval:
        return ()
    return context.approvals.authorize(approval.decision, approval.question, may_last=approval.may_last)
