"""What the rules and the tables say of a parsed script."""

from collections.abc import Iterator, Sequence

from policies.commands import readonly
from policies.commands.rules import RuleIndex
from policies.commands.shell import Command, Script

# Set beside a command that a rule allows, one of these could make it another command.
_REDIRECTING = ("PATH", "LD_", "DYLD_", "BASH", "ENV", "IFS", "SHELL", "PS4", "GIT_", "HOME", "XDG_")
_SHOWN = 120


def apply_rules(
    script: Script, commands: Sequence[Command], rules: RuleIndex
) -> tuple[str | None, list[str]]:
    """Why a rule refuses the script, or else why one asks."""
    question = doubt = None
    for words in dict.fromkeys(command.words for command in commands):
        # Once there is a question, only a certain refusal changes the answer.
        for rule, match in rules.resembling(words, certain=bool(question or doubt)):
            what = f"the {rule.decision} rule `{rule}`" + (f" ({rule.reason})" if rule.reason else "")
            shown = show(Command(words, None, 0))
            if match == "maybe":
                doubt = doubt or f"`{shown}` is not fully known before it runs, and could match {what}"
            elif rule.decision == "deny":
                return f"`{shown}` matches {what}", []
            else:
                question = question or f"`{shown}` matches {what}"
    if rules.strict and not script.understood:
        doubt = doubt or "the script cannot be fully parsed, and could match a rule; write it more plainly"
    return None, list(filter(None, [question or doubt]))


def unproven(
    script: Script, commands: Sequence[Command], programs: readonly.Programs, rules: RuleIndex | None
) -> Iterator[str]:
    """What is not provably read-only, nor allowed by one of `rules`."""
    if not script.understood:
        yield "the script cannot be fully parsed"
    odd = sorted(name for name in script.assigned if not readonly.is_harmless_variable(name))
    redirected = any(name.startswith(_REDIRECTING) for name in odd)
    for command in commands:
        if command.role == "wrapped" or (rules and not redirected and rules.allows(command.words)):
            continue
        wrapper = command.role == "wrapper"
        if not (wrapper or readonly.is_read_only(command)):
            yield f"`{show(command)}` is not known to be read-only"
        elif not programs.is_genuine(command):
            yield f"`{command.words[0].text[:_SHOWN]}` is not the system's own program"
        elif odd and (redirected or not wrapper):
            yield f"it sets {odd[0][:_SHOWN]}, which can change what a program does"
    if not script.plain:
        yield "the script writes a file, or does more than run plain commands"


def show(command: Command) -> str:
    text = " ".join(word.text[:_SHOWN] for word in command.words[:_SHOWN])
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
