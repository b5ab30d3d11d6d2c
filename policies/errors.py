"""The one error of this package."""

from collections.abc import Iterable


class PolicyError(ValueError):
    """A path, host, rule or setting that cannot be used. The message names it and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows a wrong name: the nearest right one, or all of them."""
    from difflib import get_close_matches

    names = sorted(choices)
    nearest = get_close_matches(word.lower(), names, n=1, cutoff=0.55)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(names)}."
