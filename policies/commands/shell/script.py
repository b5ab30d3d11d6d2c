"""Finds every command that a script may run, through lists, pipes, substitutions and wrappers."""

import os
import re
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from policies.commands.shell import syntax, wrappers
from policies.commands.shell.syntax import TooComplex as TooComplex
from policies.commands.words import UNKNOWN, Word, literal, operands, path_of, program
from policies.paths import MAX_PATH

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_BYTES = 512 << 10
MAX_WRAPPERS = 16  # commands inside commands, such as `sudo env bash -c`

# Syntax that only arranges commands and words. Anything else (a function, arithmetic) may act by itself.
_PLAIN = frozenset(
    {
        *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "comment"),
        *("if_statement", "elif_clause", "else_clause", "for_statement", "while_statement", "do_group"),
        *("command", "command_name", "redirected_statement", "variable_assignment", "variable_assignments"),
        *("file_redirect", "file_descriptor", "herestring_redirect", "heredoc_redirect", "heredoc_start"),
        *("heredoc_body", "heredoc_content", "heredoc_end", "command_substitution", "process_substitution"),
        *("word", "number", "string", "string_content", "raw_string", "ansi_c_string", "concatenation"),
        *("simple_expansion", "variable_name", "special_variable_name", "brace_expression"),
    }
)
# The harmless forms of syntax that can otherwise evaluate a variable's value as code.
_PLAIN_FORMS = {
    "expansion": re.compile(rb"\s*\$\{#?\w+((:?-|%%?|##?)[\w./*-]*)?\}"),
    "test_command": re.compile(rb'\[\[? (! )?-[defLnrswxz] ([\w./-]+|"([\w./-]|\$\w|\$\{\w+\})*") \]\]?'),
}
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_NOT_WORDS = (*_REDIRECTS, "variable_assignment", "comment")
_OWN_FOLDER = ("subshell", "command_substitution", "process_substitution")
_MAY_HIDE = ("word", "regex", "extglob_pattern", "string_content", "heredoc_body")
_UNBROKEN = ("simple_expansion", "variable_assignment", "concatenation")
_NOWHERE = ("/dev/null", "/dev/stdout", "/dev/stderr")
# As a program's name, one of these shows that the grammar lost its place.
_RESERVED = frozenset(
    {"if", "then", "elif", "else", "do", "while", "until", "!", "{", "coproc", "case", "for"}
)

_ASSIGNMENT = re.compile(r"\w+\+?=")


class Command(NamedTuple):
    words: tuple[Word, ...]  # never empty; git's own options are left out
    folder: str | None  # where it runs, if that is known
    group: int  # the same for the commands of one pipeline, with their substitutions
    # A wrapper only runs the next command. A wrapped one is run by a program that is judged itself.
    role: Literal["main", "wrapper", "wrapped"] = "main"
    runs_input: bool = False  # it runs, as code, text that is not in the script


class Script:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.assigned: set[str] = set()  # the variables that it sets
        self.plain = True  # nothing happens but the commands: no file is written by a redirection
        self.understood = True  # the commands are all that there are

    def give_up(self) -> None:
        self.understood = self.plain = False


class _Place(NamedTuple):
    folder: str | None
    group: int = 0
    depth: int = 0
    wrapped: bool = False


class _Reader:
    """Reads a script and those inside it from a queue, so that no input can overflow the stack."""

    def __init__(self) -> None:
        self.script = Script()
        self.queue: deque[tuple[str, _Place]] = deque()
        self._budget: syntax.Budget | None = None
        self._groups = 0

    def finish(self) -> Script:
        while self.queue:
            text, place = self.queue.popleft()
            self._budget = self._budget or syntax.Budget()
            source = text.encode(errors="replace")
            _Walk(self, source, place).run(syntax.tree(source, self._budget))
        return self.script

    def new_group(self) -> int:
        self._groups += 1
        return self._groups

    def command(self, words: Sequence[Word], place: _Place, fed: Word | None = None) -> None:
        """`fed` is the here-document or here-string on its standard input."""
        if place.depth > MAX_WRAPPERS:
            raise TooComplex(f"commands are nested more than {MAX_WRAPPERS} deep")
        if words[0].text in _RESERVED or _ASSIGNMENT.match(words[0].head):
            self.script.give_up()
            rest = wrappers.assignments(words)[1] if "=" in words[0].head else words[1:]
            if rest and len(rest) < len(words):
                self.command(rest, place._replace(depth=place.depth + 1), fed)
            return
        name, folder = program(words[0]), place.folder
        if name == "git":
            rest, folders, plain = wrappers.git(words[1:])
            words = (words[0], *rest)
            self.script.plain &= plain
            for target in folders:
                folder = _moved(folder, target)
        inner = wrappers.unwrap(name or "", words[1:]) or wrappers.Unwrapped()
        script = inner.script or (fed if inner.reads_script else None)
        unseen = not script.exact if script else inner.reads_script
        role: Literal["main", "wrapper", "wrapped"] = "wrapper" if inner.transparent else "main"
        self.script.commands.append(
            Command(tuple(words), folder, place.group, "wrapped" if place.wrapped else role, unseen)
        )
        self.script.assigned.update(inner.assigned)
        folder = _moved(folder, inner.folder) if inner.folder else folder
        place = _Place(folder, place.group, place.depth + 1, place.wrapped or not inner.transparent)
        for command in (*inner.commands, *([[UNKNOWN]] if unseen else [])):
            self.command(command, place, fed)
        if script:
            self.queue.append((script.text, place))


class _Walk:
    """One pass over one tree, in the order of the source."""

    def __init__(self, reader: _Reader, source: bytes, place: _Place) -> None:
        self._reader, self._script, self._source, self._place = reader, reader.script, source, place
        self._folder = place.folder
        self._redirects: dict[int, list[Node]] = {}  # those that follow a command, by its id

    def run(self, root: "Node") -> None:
        if root.has_error or syntax.skips_text(self._source, 0, len(self._source), [root]):
            self._script.give_up()
        stack: list[tuple[Node, int] | str | None] = [(root, self._place.group)]
        while stack:
            item = stack.pop()
            if not isinstance(item, tuple):
                self._folder = item  # a subshell has ended
                continue
            node, group = item
            if not group and node.type in ("pipeline", "command", "heredoc_redirect"):
                group = self._reader.new_group()
            if node.type in _OWN_FOLDER:
                stack.append(self._folder)
            stack += [(child, group) for child in reversed(self._visit(node, group)) if child.is_named]

    def _visit(self, node: "Node", group: int) -> "list[Node]":
        """Records what `node` itself does, and returns the children that are still to be read."""
        kind, source, children = node.type, self._source, node.children
        if kind not in _PLAIN:
            if kind in _PLAIN_FORMS and _PLAIN_FORMS[kind].fullmatch(source, node.start_byte, node.end_byte):
                return []
            self._script.plain = False
        if kind in _MAY_HIDE:
            self._look_inside(node, group)
        elif (
            children
            and kind != "string"
            and syntax.skips_text(source, node.start_byte, node.end_byte, children)
        ):
            self._script.give_up()
        if kind in _UNBROKEN and syntax.is_spread(children):
            self._script.give_up()
        match kind:
            case "command":
                self._command(node, group)
            case "redirected_statement":
                self._attach(children)
            case "file_redirect":
                self._redirect(children)
            case "heredoc_redirect":
                return self._heredoc(children)
            case "variable_assignment" | "for_statement":
                name = children[kind == "for_statement"]
                self._script.assigned.add(syntax.text(source, name.start_byte, name.end_byte))
            case "command_substitution" if children[0].type == "`":
                # Between backticks, bash reads quotes, backslashes and further backticks by other rules.
                if re.search(rb"[`\\#]", source[children[0].end_byte : node.end_byte - 1]):
                    self._script.give_up()
            case "compound_statement" if children[0].type == "((":
                self._script.plain = False
        return children

    def _look_inside(self, node: "Node", group: int) -> None:
        if syntax.hides_substitution(self._source, node):
            self._script.give_up()
            if self._place.depth < MAX_WRAPPERS // 2:  # in quotes, the grammar does find it
                text = syntax.text(self._source, node.start_byte, node.end_byte).replace('"', "")
                place = _Place(self._folder, group, self._place.depth + MAX_WRAPPERS // 2, wrapped=True)
                self._reader.queue.append((f': "{text}"', place))

    def _attach(self, children: "list[Node]") -> None:
        """The grammar hangs a redirection, and the arguments after it, on the whole list or pipeline."""
        last = children[0]
        while last.type in ("list", "pipeline", "negated_command", "redirected_statement"):
            last = last.children[0 if last.type == "redirected_statement" else -1]
        redirects = [child for child in children if child.type in _REDIRECTS]
        if last.type == "command":
            self._redirects[last.id] = redirects + self._redirects.get(last.id, [])
        elif any(is_word for _, is_word in _parts(redirects)):
            self._script.give_up()

    def _command(self, node: "Node", group: int) -> None:
        nodes = [*node.children, *self._redirects.pop(node.id, ())]
        if any(child.type == "regex" for child in nodes):
            self._script.give_up()  # after `==`, the grammar reads on through pipes as if inside `[[ ]]`
        lines = syntax.lines(self._source, _parts(nodes))
        for index, words in enumerate(lines):
            fed = self._fed(nodes) if index == len(lines) - 1 else None
            self._reader.command(words, self._place._replace(folder=self._folder, group=group), fed)
            self._follow(words)

    def _fed(self, nodes: "list[Node]") -> Word | None:
        for node in reversed(nodes):
            if node.type == "herestring_redirect":
                return syntax.word(self._source, node.children[-1])
            if node.type == "heredoc_redirect":
                parts = {child.type: child for child in node.children}
                if (body := parts.get("heredoc_body")) and (start := parts.get("heredoc_start")):
                    text = syntax.text(self._source, body.start_byte, body.end_byte)
                    as_typed = syntax.is_quoted(self._source, start) or not re.search(r"[$`\\]", text)
                    return Word(text, text if as_typed else "")
        return None

    def _follow(self, words: Sequence[Word]) -> None:
        if words[0].text in ("cd", "pushd", "popd"):
            home = literal("~") if words[0].text == "cd" else UNKNOWN
            self._folder = _moved(self._folder, next(iter(operands(words[1:])), home))

    def _redirect(self, children: "list[Node]") -> None:
        operator = next((child.type for child in children if not child.is_named), "")
        targets = [child for child in children if child.is_named and child.type != "file_descriptor"]
        if not targets:
            return  # closes a descriptor
        target = syntax.word(self._source, targets[0])
        if operator == ">&" and target.exact and re.search(r"[$`(]", target.text):
            self._script.give_up()  # bash expands this word twice
        if operator == "<":
            harmless = target.exact and not target.text.startswith("/dev/")  # /dev/tcp connects
        else:
            harmless = target.exact and operator.endswith("&") and target.text.isdigit()
        self._script.plain &= harmless or (target.exact and target.text in _NOWHERE)

    def _heredoc(self, children: "list[Node]") -> "list[Node]":
        parts = {child.type: child for child in children}
        start, body, end = (parts.get(f"heredoc_{name}") for name in ("start", "body", "end"))
        if not (start and body and end and syntax.spans_as_in_bash(self._source, start, body, end)):
            self._script.give_up()
        if start and syntax.is_quoted(self._source, start):
            return [child for child in children if child.type != "heredoc_body"]
        return children


def _parts(nodes: "Sequence[Node]") -> "list[tuple[Node, bool]]":
    """A command's words and what lies between them, with those that the grammar put in redirections."""
    parts = []
    for node in nodes:
        if node.type == "file_redirect":
            closes = any(child.type in ("<&-", ">&-") for child in node.children)
            words = {child.id for child in node.children_by_field_name("destination")[0 if closes else 1 :]}
            parts += [(child, child.id in words) for child in node.children]
        elif node.type == "heredoc_redirect":
            inside = [*node.children_by_field_name("argument"), *node.children_by_field_name("redirect")]
            parts += [(node.children[0], False), *_parts(sorted(inside, key=lambda child: child.start_byte))]
        else:
            parts.append((node, node.type not in _NOT_WORDS))
    return parts


def _moved(folder: str | None, target: Word) -> str | None:
    path = None if target.text == "-" else path_of(target, folder)
    return os.path.normpath(path) if path and len(path) < MAX_PATH else None


def parse(command: str | Sequence[str], cwd: str) -> Script:
    """A string is a bash script; a list is a program and its arguments. Raises TooComplex."""
    pieces = [command] if isinstance(command, str) else command
    if sum(map(len, pieces)) > MAX_BYTES:
        raise TooComplex(f"the script is larger than {MAX_BYTES >> 10} KiB")
    reader = _Reader()
    if any("\0" in piece for piece in pieces):
        reader.script.give_up()
    if isinstance(command, str):
        reader.queue.append((command, _Place(cwd)))
    elif command:
        reader.command([literal(word) for word in command], _Place(cwd, reader.new_group()))
    return reader.finish()
