"""Slash commands and `!command`."""

import itertools
import re
import time
from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING, NamedTuple, Protocol

from agent.config import Settings
from agent.config.schema import APPROVAL_POLICIES
from agent.context import review
from agent.context.prompts import prompt
from agent.events import Notice
from agent.frontends.terminal import allowing
from agent.frontends.terminal.channel import Channel, Clear, Copy, Dialog, Facts, Option, Patch
from agent.frontends.terminal.header import header
from agent.frontends.terminal.rewind import rewind
from agent.text import dollars
from agent.threads.log import list_threads
from agent.threads.resume import reload
from policies import Grant, PolicyError
from policies.grants import FLAGS
from policies.modes import MODES
from sandbox import Conflict, SandboxError, UndoResult

if TYPE_CHECKING:
    from agent.session import Session

KEYS = (
    ("!COMMAND", "Run a command in the sandbox, and show the model"),
    ("@FILE", "Attach a file or folder, which commands can then read"),
    ("Enter", "Send; during a turn, queue for the next step"),
    ("Ctrl-J, Alt-Enter", "New line"),
    ("Shift-Tab", "Switch plan mode on or off"),
    ("Ctrl-G", "Write the message in $EDITOR"),
    ("Esc, Ctrl-C", "Stop the turn"),
    ("Ctrl-O", "Show what was last folded"),
    ("Up, Ctrl-R", "Recall or search earlier messages"),
    ("Ctrl-D", "Leave"),
)


class Driver(Protocol):
    """What a command may ask of whoever runs it."""

    given: Settings
    channel: Channel
    session: "Session | None"
    resumable: str
    offers: list[Grant]
    undone_together: int

    def open(self, settings: Settings, resume: str | None) -> None: ...
    def converse(self, text: str) -> None: ...
    def finish(self) -> None: ...


class Command(NamedTuple):
    run: "Callable[[Driver, Session, str], object]"
    help: str
    arguments: str = ""
    words: tuple[str, ...] = ()  # for completion
    any_time: bool = False  # waits for nothing
    in_turn: bool = False  # waits for other commands, but not for a turn


def is_command(text: str, session: "Session | None") -> bool:
    """`/etc/hosts is wrong` is a message. So is a skill's `/name`, which the model has been told about."""
    return bool(re.match(r"!|/[\w:-]*(\s|$)", text)) and text.split()[0].lower() not in skills(session)


def skills(session: "Session | None") -> dict[str, str]:
    """Each skill's `/name` and description. A project cannot take the name of one of our commands."""
    found = {f"/{skill.name.lower()}": skill.description for skill in session.model.skills} if session else {}
    return {name: text for name, text in found.items() if name not in COMMANDS}


def find(text: str) -> Command | None:
    return COMMANDS.get(text.split()[0].lower()) if text.startswith("/") else None


def run(driver: Driver, session: "Session", text: str) -> None:
    if text.startswith("!"):
        if not text[1:].strip():
            raise PolicyError("Put a command after the mark, as in: !git status")
        session.run_command(text[1:].strip())
        driver.resumable = session.thread_id
        return
    name, *rest = text.split(None, 1)
    if not (command := find(text)):
        known = [*COMMANDS, *skills(session)]
        near = "".join(f" Did you mean {match}?" for match in get_close_matches(name.lower(), known, 1))
        raise PolicyError(f"There is no {name}.{near} /help lists the commands.")
    if rest and not command.arguments:
        raise PolicyError(f"{name} takes no arguments.")
    result = command.run(driver, session, "".join(rest).strip())
    if isinstance(result, str):
        driver.channel.post(Notice(result, "info"))
    elif isinstance(result, Facts | Patch | Copy):
        driver.channel.post(result)


def _status(driver: Driver, session: "Session", _: str) -> Facts:
    title, rows = header(session)
    usage, tokens, window = session.model.usage
    spent = f"{usage.input_tokens:,} in ({usage.cached_input_tokens:,} cached), {usage.output_tokens:,} out"
    spent += f", {dollars(usage.cost)}" if usage.cost else ""
    more = [("thread", session.thread_id), ("context", f"{tokens:,} of {window:,} tokens"), ("tokens", spent)]
    return Facts(title, [*rows, *more])


def _permissions(driver: Driver, session: "Session", text: str) -> Facts | str:
    words = text.lower().split()
    if not words:
        now = (session.policy.permissions.mode, session.settings.approval_policy)
        choices = [("sandbox", mode) for mode in MODES] + [
            ("approvals", policy) for policy in APPROVAL_POLICIES
        ]
        options = [
            Option(str(n), f"{kind:<10} {name}" + " (now)" * (name in now), name)
            for n, (kind, name) in enumerate(choices, 1)
        ]
        chosen = driver.channel.ask(
            Dialog(Facts("Change the sandbox or when to be asked", ()), options)
        ).value
        if not chosen:
            return "Nothing was changed."
        words = [chosen]
    if unknown := [word for word in words if word not in (*MODES, *APPROVAL_POLICIES)]:
        raise PolicyError(f"{unknown[0]} is none of: {', '.join((*MODES, *APPROVAL_POLICIES))}.")
    mode, policy = (
        next((m for m in MODES if m in words), None),
        next((p for p in APPROVAL_POLICIES if p in words), None),
    )
    if mode == "danger-full-access" and not text:
        warning = Facts("Turn the sandbox off?", [("opens", "all your files, secrets and the network")])
        options = [Option("9", "Turn it off", "off"), Option("n", "Keep it on", "")]
        if not driver.channel.ask(Dialog(warning, options)).value:
            return "Nothing was changed."
    session.policy.set(mode, policy)
    return header(session)


def _plan(driver: Driver, session: "Session", task: str) -> str | None:
    policy = session.policy
    if policy.planning and not task:
        policy.set_planning(False)
        return f"Plan mode is off. The sandbox is {policy.permissions.mode}."
    if not policy.planning:
        running = session.commands.processes()
        policy.set_planning(True)
        said = "Plan mode is on: the sandbox is read-only until you accept a plan."
        driver.channel.post(Notice(said + " Running commands were stopped." * bool(running), "info"))
    if task:
        driver.converse(task)
    return None


def _model(driver: Driver, session: "Session", text: str) -> str:
    if len(words := text.split()) > 2:
        raise PolicyError("Name a model and, if you like, an effort: /model NAME [EFFORT]")
    if not words and len(names := session.model.names()) > 1:
        now = session.model.provider.model
        options = [Option("", n + " (now)" * (n == now), n) for n in sorted(names, key=lambda n: n != now)]
        dialog = Dialog(Facts("Choose a model", ()), options, searchable=True)
        words = (driver.channel.ask(dialog).value or "").split()
    if words:
        session.model.switch(*words)
    return f"The model is {dict(header(session).rows)['model']}." + " /model NAME [EFFORT] changes it." * (
        not words
    )


def _cd(driver: Driver, session: "Session", path: str) -> str:
    session.policy.change_directory(path or session.policy.permissions.workspace)
    return f"Commands start in {session.settings.cwd}. The writable folders are the same."


def _diff(driver: Driver, session: "Session", text: str) -> Patch | str:
    if text not in ("", "thread", "tree"):
        raise PolicyError(
            "/diff shows the last turn, /diff thread all turns, and /diff tree what is uncommitted."
        )
    if text != "tree":
        patch = session.changes.diff(text == "thread").decode(errors="backslashreplace")
        return Patch(patch) if patch else "No file was changed. /diff tree shows what is uncommitted."
    patch, remark = review.working_tree(session.commands.query)
    if remark:
        driver.channel.post(Notice(remark))
    return Patch(patch) if patch else "The working tree is clean."


def _review(driver: Driver, session: "Session", text: str) -> None:
    named = re.match(r"--base(?:=|\s+|$)(\S*)\s*", text)
    base, focus = (named[1], text[named.end() :]) if named else (None, text)
    with session.policy.reviewing():
        driver.converse(review.review_prompt(session.commands.query, base, focus))


def _revert(driver: Driver, session: "Session", *, redo: bool) -> str:
    result = _undo(driver, session, redo=redo)
    if not (redo or result.dry_run):
        driver.undone_together = 0
    while redo and not result.dry_run and driver.undone_together > 1:
        driver.undone_together -= 1
        driver.channel.post(Notice(result.summary, "info"))
        result = _undo(driver, session, redo=True, agreed=True)
    return "Nothing was changed." if result.dry_run and result.title is not None else result.summary


def _rewind(driver: Driver, session: "Session", number: str) -> str:
    turns = itertools.count(1)

    def undo() -> UndoResult:
        if not (result := _undo(driver, session, agreed=True)).dry_run:
            driver.undone_together = next(turns)
        return result

    return rewind(driver.channel, session, number, undo)


def _undo(driver: Driver, session: "Session", *, redo: bool = False, agreed: bool = False) -> UndoResult:
    choices = [Option("1", "Keep my changes", "keep"), Option("2", "Overwrite them", "overwrite")]
    answers: dict[frozenset[str], str | None] = {}

    def confirm(preview: UndoResult) -> bool:
        if agreed and not (preview.conflicts or preview.scanned):
            return True
        title, *lines = preview.summary.split("\n")
        lines += ["The other turns that /rewind undid follow."] * (redo and driver.undone_together > 1)
        options = choices if preview.conflicts else [Option("1", "Redo" if redo else "Undo", "yes")]
        answer = driver.channel.ask(Dialog(Facts(title, [("", line) for line in lines]), options)).value
        answers[frozenset(dict(preview.conflicts))] = answer
        return bool(answer)

    def resolve(conflicts: dict[str, str]) -> bool:
        dialog = Dialog(Facts("These are not as the turn left them", list(conflicts.items())), choices)
        if not (answer := answers.get(frozenset(conflicts)) or driver.channel.ask(dialog).value):
            raise Conflict(conflicts)
        return answer == "overwrite"

    return session.changes.undo(resolve, confirm=confirm, redo=redo)


def _ps(driver: Driver, session: "Session", _: str) -> Facts | str:
    rows = [
        (
            str(p.pid),
            f"{p.memory >> 20:>5} MB {time.time() - p.started:>6.0f} s  {' '.join(p.command.split())[:200]}",
        )
        for p in session.commands.processes()
    ]
    return Facts("Running in the sandbox", rows) if rows else "Nothing is running."


def _stop(driver: Driver, session: "Session", _: str) -> str:
    session.commands.stop_all()
    return "Every command is stopped."


def _mcp(driver: Driver, session: "Session", text: str) -> Facts | str:
    if text not in ("", "refresh"):
        raise PolicyError("/mcp lists the servers, and /mcp refresh gives the model their current tools.")
    if not session.servers.status():
        return "No MCP server is set up. `agent mcp add` adds one."
    if text:
        session.servers.list_again()
        session.model.refresh_tools()
    rows = [
        (s.name, f"{s.state}: {s.detail or ', '.join(s.tools) or 'no tools'}")
        for s in session.servers.status()
    ]
    return Facts("MCP servers", rows)


def _skills(driver: Driver, session: "Session", _: str) -> Facts | str:
    rows = [(f"/{skill.name}", skill.description) for skill in session.model.skills]
    return Facts("Skills", rows) if rows else "There are no skills. Each is a folder in .agents/skills."


def _switch(driver: Driver, session: "Session", resume: str | None) -> None:
    """A new thread keeps the mode, the policy and the model, and none of the thread's grants."""
    same, previous = reload(session.settings), driver.resumable or None
    try:
        driver.open(driver.given if resume else same, resume)
    except (PolicyError, SandboxError):
        driver.open(same, previous)
        raise


def _clear(driver: Driver, session: "Session", _: str) -> None:
    driver.channel.post(Clear())
    _switch(driver, session, None)


def _resume(driver: Driver, session: "Session", name: str) -> None:
    if thread := name or pick_thread(driver):
        _switch(driver, session, thread)


def pick_thread(driver: Driver) -> str | None:
    settings = driver.session.settings if driver.session else driver.given
    options = [
        Option("", f"{time.strftime('%b %d %H:%M', time.localtime(t.updated))}  {t.id[:8]}  {t.title}", t.id)
        for t in list_threads(settings.home, settings.permissions.workspace)
        if t.id != driver.resumable
    ]
    if not options:
        driver.channel.post(Notice("This workspace has no other thread.", "info"))
        return None
    return driver.channel.ask(Dialog(Facts("Resume a thread", ()), options, searchable=True)).value


def _help(driver: Driver, session: "Session", _: str) -> Facts:
    rows = [(f"{name} {command.arguments}".strip(), command.help) for name, command in COMMANDS.items()]
    return Facts("Commands and keys", [*rows, ("", ""), *KEYS])


COMMANDS = {
    "/permissions": Command(
        _permissions, "Change the sandbox or when you are asked", "[NAME]", (*MODES, *APPROVAL_POLICIES)
    ),
    "/plan": Command(_plan, "Stay read-only until you accept a plan, or leave that mode", "[TASK]"),
    "/allow": Command(
        lambda driver, session, text: allowing.allow(driver.channel, session, text, driver.offers),
        "Give a grant, or pick from what was blocked",
        "[KIND TARGET]",
        (*FLAGS, allowing.PROJECT),
        in_turn=True,
    ),
    "/revoke": Command(
        lambda driver, session, text: allowing.revoke(driver.channel, session, text),
        "Take a grant back",
        "[KIND TARGET]",
        tuple(FLAGS),
    ),
    "/model": Command(_model, "Show or change the model", "[NAME [EFFORT]]"),
    "/cd": Command(_cd, "Change where commands start", "[PATH]"),
    "/compact": Command(
        lambda _, session, __: session.model.compact(), "Summarise the thread to free context"
    ),
    "/diff": Command(
        _diff, "Show the last turn's changes, the thread's, or git's", "[thread|tree]", ("thread", "tree")
    ),
    "/undo": Command(lambda d, s, _: _revert(d, s, redo=False), "Put back what the last turn changed"),
    "/redo": Command(lambda d, s, _: _revert(d, s, redo=True), "Undo the last undo"),
    "/rewind": Command(_rewind, "Go back to an earlier message, with or without its files", "[N]"),
    "/status": Command(_status, "Show the model, the sandbox and the tokens used", any_time=True),
    "/ps": Command(_ps, "List what runs in the sandbox", any_time=True),
    "/stop": Command(_stop, "Kill all that runs in the sandbox", any_time=True),
    "/mcp": Command(_mcp, "List MCP servers, or load their current tools", "[refresh]", ("refresh",)),
    "/skills": Command(_skills, "List skills", any_time=True),
    "/init": Command(
        lambda driver, *_: driver.converse(prompt("init")), "Write an AGENTS.md for this project"
    ),
    "/review": Command(_review, "Review the current changes", "[--base REF] [FOCUS]", ("--base",)),
    "/new": Command(lambda driver, session, _: _switch(driver, session, None), "Start a new thread"),
    "/clear": Command(_clear, "Clear the screen and start a new thread"),
    "/copy": Command(lambda *_: Copy(), "Copy the last answer", any_time=True),
    "/resume": Command(_resume, "Go on with an earlier thread", "[ID]"),
    "/help": Command(_help, "Show this list", any_time=True),
    "/quit": Command(lambda driver, *_: driver.finish(), "Leave", any_time=True),
}
