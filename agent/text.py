"""Keeps untrusted text as text, in a terminal and in a prompt's markup."""

import re

# Controls but tab and newline, bidi and zero-width marks, line separators, surrogates and tag characters.
_UNSAFE = (
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e"
    "\u2060-\u2069\ufeff\ud800-\udfff\U000e0000-\U000e007f]"
)
_STYLING = r"\x1b\[[0-?]*[ -/]*[@-~]|\r(?=\n)"


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def exact(text: str) -> str:
    """For what the user approves: nothing is dropped, and all that cannot be seen is spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t" else _escape(c) for c in text)


def one_line(text: str) -> str:
    """For a name: a line break in it must not start a line that could pass for ours."""
    return exact(text).replace("\n", "\\n").replace("\t", "\\t")


def printable(text: str) -> str:
    """For prose and output: colour codes are dropped, and other controls are spelled out."""
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(_UNSAFE, lambda match: _escape(match[0]), re.sub(_STYLING, "", text))


def inline(text: str) -> str:
    """For a name inside a prompt's markup: one line, which opens and closes no tag."""
    return exact(text).replace("<", "&lt;").replace(">", "&gt;").replace("\n", "\\n")


def element(tag: str, body: str) -> str:
    """`body` between tags that it cannot close."""
    return f"<{tag}>\n{re.sub(rf'(?i)<(?=/[ ]*{tag})', '&lt;', body)}\n</{tag}>"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 else f"${cost:.4f}"
