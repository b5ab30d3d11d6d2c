"""The end of plan mode. While `settings.plan` is set, `config.load` builds read-only permissions."""

from agent.approvals import Approvals
from agent.events import Question
from agent.session.policy import Policy

ACCEPTED = "I accept the plan. Carry it out."


def review(plan: str, policy: Policy, approvals: Approvals) -> str | None:
    """Puts the model's answer to the user. Returns their message for the model, or None to end the turn."""
    if not policy.planning:
        return None
    opens = (f"sandbox mode {policy.settings.sandbox_mode}",)
    answer = approvals.confirm(Question("plan", plan, "plan mode is on", opens=opens))
    if answer.scope is None:
        return answer.message or None
    policy.set_planning(False)
    return ACCEPTED
