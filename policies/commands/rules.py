"""The user's rules: a pattern of words, and whether a command that matches runs, asks or is refused."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from policies.commands.words import Word, program
from policies.errors import PolicyError, suggest

Pattern = tuple[tuple[str, ...], ...]  # for each word, its alternatives
Match = Literal["yes", "maybe", "no"]

_KEYS = ("pattern", "decision", "reason")
_DECISIONS = ("allow", "ask", "deny")


class Rule(NamedTuple):
    pattern: Pattern
    decision: Literal["allow", "ask", "deny"]
    reason: str = ""
    source: str = ""  # the file that it came from

    def __str__(self) -> str:
        return " ".join("|".join(choices) for choices in self.pattern)


def parse_rules(tables: object, source: str) -> tuple[Rule, ...]:
    if not isinstance(tables, list | tuple):
        raise PolicyError(f"{source}: rules must be a list of tables. Start each with [[rules]].")
    return tuple(_rule(table, source, f"{source}: rule {n}") for n, table in enumerate(tables, 1))


def _rule(table: object, source: str, where: str) -> Rule:
    if not isinstance(table, Mapping):
        raise PolicyError(f"{where} must be a table with a pattern and a decision.")
    for key in table:
        if key not in _KEYS:
            raise PolicyError(f"{where} has an unknown key {key!r}. {suggest(key, _KEYS)}")
    if "decision" not in table:
        raise PolicyError(f'{where} has no decision. Add decision = "allow", "ask" or "deny".')
    decision, reason = table["decision"], table.get("reason", "")
    if decision not in _DECISIONS:
        raise PolicyError(f"{where}: {decision!r} is not a decision. {suggest(str(decision), _DECISIONS)}")
    if not isinstance(reason, str):
        raise PolicyError(f"{where}: reason must be a string.")
    return Rule(parse_pattern(table.get("pattern"), where), decision, reason, source)


def parse_pattern(value: object, where: str) -> Pattern:
    """From a list of words and lists of alternatives, or from a string such as `git push|pull`."""
    if isinstance(value, str) and not any(quote in value for quote in "'\""):
        value = [word.split("|") for word in value.split()]
    items = value if isinstance(value, list | tuple) else ()
    pattern = tuple(tuple(item) if isinstance(item, list | tuple) else (item,) for item in items)
    if not pattern or not all(
        choices and all(isinstance(w, str) and w for w in choices) for choices in pattern
    ):
        raise PolicyError(f'{where} needs a pattern of words, such as ["git", ["push", "pull"]].')
    if any(len(name.split()) != 1 for name in pattern[0]):
        raise PolicyError(
            f'{where}: give each word of {pattern[0][0]!r} its own string, as in ["git", "push"].'
        )
    if any(word != word.strip() for choices in pattern for word in choices):
        raise PolicyError(
            f"{where}: a word has a space around it, so it would never match. Remove the space."
        )
    if any(word.endswith("*") for choices in pattern for word in choices):
        raise PolicyError(f"{where}: `*` is not a wildcard. A pattern already matches whatever follows it.")
    return pattern


class RuleIndex:
    """Rules by their first two words, so that a command meets only those that could match it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.strict = [rule for rule in rules if rule.decision != "allow"]
        self._allowing: dict[tuple[str, str], list[Rule]] = {}
        self._strict: dict[str, dict[str, list[Rule]]] = {}
        for rule in rules:
            seconds = rule.pattern[1] if len(rule.pattern) > 1 else ("",)
            for name, second in ((name, second) for name in rule.pattern[0] for second in seconds):
                if rule.decision == "allow":
                    self._allowing.setdefault((name, second), []).append(rule)
                else:
                    by_second = self._strict.setdefault(name.rpartition("/")[2].lower(), {})
                    by_second.setdefault("" if second.startswith(("-", "+")) else second, []).append(rule)

    def allows(self, words: Sequence[Word]) -> bool:
        keys = {(words[0].text, second) for second in ("", *(word.text for word in words[1:2]))}
        return any(_starts_with(rule.pattern, words) for key in keys for rule in self._allowing.get(key, ()))

    def resembling(self, words: Sequence[Word], certain: bool = False) -> Iterator[tuple[Rule, Match]]:
        """The `ask` and `deny` rules that match, wherever the program is. With `certain`, no maybes."""
        name, arguments = program(words[0]), words[1:]
        if name is None:
            yield from ((rule, "maybe") for rule in self.strict[: not certain])
            return
        by_second = self._strict.get(name, {})
        leading = list(_leading(arguments)) if by_second else []
        exact = certain or all(word.exact for word in leading)
        for second in dict.fromkeys(("", *(word.text for word in leading))) if exact else by_second:
            for rule in by_second.get(second, ()):
                match = _resembles(rule.pattern, arguments)
                if match == "yes" or (match == "maybe" and not certain):
                    yield rule, match


_latest = RuleIndex(())


def index(rules: Sequence[Rule]) -> RuleIndex:
    """A thread's rules are one tuple, so the latest index is nearly always the one wanted."""
    global _latest
    found = _latest
    if found.rules is not rules:
        found = _latest = RuleIndex(tuple(rules))
    return found


def _starts_with(pattern: Pattern, words: Sequence[Word]) -> bool:
    """The strict match, for `allow`: these very words, first and in order."""
    pairs = zip(pattern, words, strict=False)
    return len(words) >= len(pattern) and all(word.exact and word.text in choices for choices, word in pairs)


def _resembles(pattern: Pattern, arguments: Sequence[Word]) -> Match:
    """The loose match, for `ask` and `deny`, of what follows the program: options may be anywhere."""
    options = [choices for choices in pattern[1:] if all(word.startswith("-") for word in choices)]
    rest = [choices for choices in pattern[1:] if choices not in options]
    found = {_has_operands(rest, arguments), *(_has_option(choices, arguments) for choices in options)}
    return "no" if "no" in found else "maybe" if "maybe" in found else "yes"


def _leading(arguments: Sequence[Word]) -> Iterator[Word]:
    """The words that could be the first operand: one after an option may be that option's value instead."""
    may_be_value = False
    for word in arguments:
        if word.head.startswith(("-", "+")):
            may_be_value = "=" not in word.head
            continue
        yield word
        if not may_be_value and not word.may_be_option:
            return
        may_be_value = False


def _has_operands(wanted: list[tuple[str, ...]], arguments: Sequence[Word]) -> Match:
    matched, may_be_value, doubt = 0, False, False
    for word in arguments:
        if matched == len(wanted):
            break
        if word.exact and word.text in wanted[matched]:
            matched, may_be_value = matched + 1, False
        elif word.head.startswith(("-", "+")):
            may_be_value = "=" not in word.head
        else:
            doubt = doubt or (not word.exact and any(w.startswith(word.head) for w in wanted[matched]))
            if not may_be_value and not word.may_be_option:
                break
            may_be_value = False
    return "yes" if matched == len(wanted) else "maybe" if doubt else "no"


def _has_option(choices: tuple[str, ...], arguments: Sequence[Word]) -> Match:
    given = [word.head for word in arguments if word.head.startswith("-")]
    names = {*given, *(option.partition("=")[0] for option in given)}
    letters = {letter for option in given if not option.startswith("--") for letter in option[1:]}
    # `-rf` is also `-fr` and `-r -f`; a longer one, such as `-delete`, is a word.
    if any(c in names or (c[1:].isalpha() and len(c) <= 4 and letters.issuperset(c[1:])) for c in choices):
        return "yes"
    return "maybe" if any(not word.exact and word.may_be_option for word in arguments) else "no"
