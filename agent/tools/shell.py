"""`shell` and `write_stdin`: commands, under the sandbox and the approval policy."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from agent.approvals import Refused
from agent.context.items import Json
from agent.events import CommandExecution, ItemCompleted, Question
from agent.tools.command import Command, as_script
from agent.tools.tool import Context, ToolError, field, function, new_item_id, table
from policies import Grant, Permissions
from policies.decision import Decision, decide, decide_grants
from policies.grants import make_grant, needed
from policies.paths import beneath, resolve, search_path_without
from sandbox import DEVNULL, PIPE, STDOUT, Sandbox
from sandbox.denials import describe, path_denial
from sandbox.journal.results import listed

DEFAULT_TIMEOUT_MS = 300_000
SESSION_WAIT_MS = 1000
MAX_WAIT_MS = 24 * 3600 * 1000
MAX_SESSIONS = 64
MAX_GRANTS = 32
_MAX_RERUNS = 5
_LONGEST_LINE = 16 << 10
_NOT_FOUND = 127
_NOT_ON_PATH = "Outside the sandbox, PATH has no writable folder. Name a program in one by its path."

_STRINGS = field("array", items=field("string"))
_GRANT_KINDS = {"read": "read", "write": "write", "hosts": "host", "ports": "port", "env": "env"}
_PERMISSIONS = table(
    read=_STRINGS,
    write=_STRINGS,
    hosts=_STRINGS,
    ports=field("array", items=field("integer")),
    env=_STRINGS,
    unsandboxed=field("boolean"),
)
SHELL = function(
    "shell",
    "Run a command in the sandbox. Returns its exit code and output.",
    table(
        "command",
        command=field(["string", "array"], "A bash command line, or several", items=field("string")),
        workdir=field("string"),
        timeout_ms=field("integer", f"Default {DEFAULT_TIMEOUT_MS}. With tty or background: wait this long"),
        tty=field("boolean", "Give it a terminal, and leave it running for write_stdin"),
        background=field("boolean", "Leave it running for write_stdin"),
        permissions=_PERMISSIONS | {"description": "Extra access to ask the user for"},
        justification=field("string", "Why, for the user"),
    ),
)
WRITE_STDIN = function(
    "write_stdin",
    "Send text to a running command, or only poll it. Returns its new output.",
    table(
        "session_id",
        session_id=field("integer"),
        chars=field("string"),
        timeout_ms=field("integer", f"Wait this long; default {SESSION_WAIT_MS}"),
        eof=field("boolean", "Close its input"),
        stop=field("boolean", "Kill it"),
    ),
)


class Shell:
    def __init__(self, context: Context, output_limit: int) -> None:
        self.sessions: dict[int, Command] = {}
        self.output_limit = output_limit
        self._context = context
        self._numbers = itertools.count(1)

    def read_only(self, arguments: Json) -> bool:
        plain = arguments.keys() <= {"command", "workdir", "timeout_ms", "justification"}
        return plain and judge(self._context, arguments["command"], self._workdir(arguments))[::2] == (
            "run",
            True,
        )

    def run(self, arguments: Json) -> str:
        context, script = self._context, as_script(arguments["command"])
        if not script.strip() or re.search("[\0\ud800-\udfff]", script):
            raise ToolError("`command` must be text that is not empty and has no NUL.")
        item = CommandExecution(new_item_id(), script, self._workdir(arguments))
        grants, unsandboxed = self._requested(arguments, item.cwd)
        question = Question(
            "command", script, "", arguments.get("justification", ""), item.cwd, grants, unsandboxed
        )
        decision = judge(context, arguments["command"], item.cwd, grants, unsandboxed)
        if grants and _lasts(arguments):
            decision = decision._replace(reason=f"{decision.reason}; it would stay running with that access")
        try:
            once = context.approvals.settle(decision, question._replace(item_id=item.id))
        except Refused as refusal:
            context.emit(ItemCompleted(item._replace(aggregated_output=str(refusal), status="declined")))
            raise
        if not decision.read_only:
            context.before_change()
        if unsandboxed:
            with context.outside_sandbox(), self._unconfined() as box:
                command, output = self.execute(item, arguments, (), box)
            return f"{_NOT_ON_PATH}\n{output}" if command.process.returncode == _NOT_FOUND else output
        command, output = self.execute(item, arguments, once)
        if context.approvals.policy == "on-failure":
            return self._offer_grants(command, output, arguments, once)
        return output

    def execute(
        self,
        item: CommandExecution,
        arguments: Json,
        grants: tuple[Grant, ...] = (),
        box: Sandbox | None = None,
    ) -> tuple[Command, str]:
        """Runs a command that is settled already."""
        context = self._context
        context.interrupt.check()
        session = self._new_session() if _lasts(arguments) else None
        seconds = wait_seconds(arguments, SESSION_WAIT_MS if session else DEFAULT_TIMEOUT_MS)
        try:
            process = (box or context.box).spawn(
                arguments["command"],
                cwd=item.cwd,
                stdin=PIPE if session else DEVNULL,
                stderr=STDOUT,
                tty=arguments.get("tty", False),
                grants=grants,
                max_output=self.output_limit,
            )
        except OSError as error:
            problem = f"Cannot start the command in {item.cwd}: {error}."
            if (
                not box
                and os.path.isdir(item.cwd)
                and (rule := context.box.permissions.blocks_read(item.cwd))
            ):
                problem += (
                    f" {describe(path_denial('read', item.cwd, rule, item.cwd, context.box.permissions))}"
                )
            elif not isinstance(arguments["command"], str):
                problem += " A list is run with no shell; pass a script as one string."
            if box:
                problem += f" {_NOT_ON_PATH}"
            context.emit(
                ItemCompleted(item._replace(aggregated_output=problem, exit_code=127, status="failed"))
            )
            raise ToolError(problem) from None
        command = Command(context, process, item, self.output_limit)
        command.grants = grants
        output = command.follow(seconds, session=session)
        if session and process.returncode is None:
            self.sessions[session] = command
        return command, output

    def _offer_grants(self, command: Command, output: str, arguments: Json, once: tuple[Grant, ...]) -> str:
        """`on-failure`: offers what would lift the denials. A yes rolls the command back and reruns it."""
        context = self._context
        for _ in range(_MAX_RERUNS):
            permissions = context.box.permissions
            grants = tuple(
                g for g in command.grants_that_would_help() if g not in once and needed(g, permissions)
            )
            if not grants or command.process.returncode is None or context.interrupt.reason:
                break
            item = command.item._replace(id=new_item_id())
            decision = decide_grants(grants, permissions, "on-failure")
            reason = "the sandbox blocked this command; with this grant it runs again"
            question = Question(
                "command", item.command, "", cwd=item.cwd, grants=grants, item_id=command.item.id
            )
            try:
                once += context.approvals.settle(
                    decision._replace(reason=reason) if decision.decision == "ask" else decision, question
                )
            except Refused as refusal:
                return f"{refusal}\n{output}"
            left = context.box.roll_back(command.process)
            command, output = self.execute(item, arguments, once)
            if left:
                output = f"This is a second run. Not put back after the first: {listed(left)}\n{output}"
        return output

    def _workdir(self, arguments: Json) -> str:
        return (
            resolve(arguments["workdir"], self._context.cwd)
            if arguments.get("workdir")
            else self._context.cwd
        )

    def _requested(self, arguments: Json, cwd: str) -> tuple[tuple[Grant, ...], bool]:
        """What the model asked for, less what it has already."""
        asked, permissions = arguments.get("permissions", {}), self._context.box.permissions
        if permissions.mode == "danger-full-access":
            return (), False
        if asked.get("unsandboxed"):
            if _lasts(arguments):
                raise ToolError("An unsandboxed command runs once, to its end: drop `tty` and `background`.")
            return (), True
        targets = [(kind, str(target)) for key, kind in _GRANT_KINDS.items() for target in asked.get(key, ())]
        if len(targets) > MAX_GRANTS:
            raise ToolError(f"Ask for at most {MAX_GRANTS} paths, hosts, ports and variables at a time.")
        grants = dict.fromkeys(make_grant(kind, target, permissions, cwd) for kind, target in targets)
        return tuple(grant for grant in grants if needed(grant, permissions)), False

    def _new_session(self) -> int:
        if len(self.sessions) >= MAX_SESSIONS:
            self.sessions = {n: c for n, c in self.sessions.items() if c.process.returncode is None}
        if len(self.sessions) >= MAX_SESSIONS:
            raise ToolError(f"{MAX_SESSIONS} commands are running. Stop some with write_stdin.")
        return next(self._numbers)

    @contextmanager
    def _unconfined(self) -> Iterator[Sandbox]:
        """For one command that the user let out. What it leaves running ends with it."""
        confined = self._context.box.permissions
        unconfined = Permissions.danger_full_access(confined.workspace)
        # The name that the user approved must not lead to a program of a command's or the repository's.
        project = self._context.approvals.settings.project
        planted = confined.writable if beneath(confined.home, project) else (*confined.writable, project)
        variables = dict(confined.environment.set)
        variables["PATH"] = search_path_without(planted, variables.get("PATH") or os.environ.get("PATH", ""))
        keep = tuple(name for name in confined.environment.keep if name != "PATH")
        environment = confined.environment._replace(set=tuple(variables.items()), keep=keep)
        with Sandbox(unconfined._replace(environment=environment), redact=self._context.box.redact) as box:
            yield box


class WriteStdin:
    def __init__(self, context: Context, shell: Shell) -> None:
        self._context = context
        self._shell = shell

    def read_only(self, arguments: Json) -> bool:
        return False

    def run(self, arguments: Json) -> str:
        sessions, number = self._shell.sessions, arguments["session_id"]
        if number not in sessions:
            raise ToolError(
                f"There is no session {number}. Running: {', '.join(map(str, sessions)) or 'none'}."
            )
        command, seconds = sessions[number], wait_seconds(arguments, SESSION_WAIT_MS)
        self._context.before_change()
        if arguments.get("stop"):
            command.process.interrupt()
        elif arguments.get("chars"):
            self._type(command, arguments["chars"])
        if arguments.get("eof"):
            command.process.close_stdin()
        command.item = command.item._replace(id=new_item_id())
        output = command.follow(seconds, session=number)
        if command.process.returncode is not None:
            del sessions[number]
        return output

    def _type(self, command: Command, text: str) -> None:
        line = command.unfinished_line + text
        if line.strip("\x03\x04\r\n\t "):
            self._settle(command, line)
        command.unfinished_line = re.split(r"(?<!\\)[\r\n]", line)[-1][-_LONGEST_LINE:]
        try:
            with self._context.interrupt.stopping(command.process.kill):
                command.process.write(text.encode(errors="replace"))
        except OSError as error:
            if command.process.returncode is None:
                raise ToolError(f"The command does not take the input: {error}.") from None

    def _settle(self, command: Command, text: str) -> None:
        """What is typed to a shell is a command, and meets the same rules."""
        context, item = self._context, command.item
        is_shell = any(
            re.fullmatch(r"(ba|z|da|k|fi)?sh", os.path.basename(word)) for word in item.command.split()
        )
        if not (is_shell or command.grants or context.approvals.policy == "untrusted"):
            return
        decision = judge(context, text, item.cwd)
        if decision.decision == "run" and command.grants:
            decision = Decision("ask", "the running command holds a grant that was given once")
        elif decision.decision == "run" and not is_shell:
            decision = Decision("ask", "input to a running program can do anything that it can")
        purpose = f"Input for `{item.command}`"
        question = Question("command", text, "", purpose, item.cwd, command.grants, item_id=item.id)
        context.approvals.settle(decision, question, may_last=False)


def judge(
    context: Context,
    command: str | list[str],
    cwd: str,
    grants: tuple[Grant, ...] = (),
    unsandboxed: bool = False,
) -> Decision:
    approvals = context.approvals
    policy, rules = approvals.policy, approvals.settings.rules
    return decide(
        command, context.box.permissions, policy, rules, cwd=cwd, grants=grants, unsandboxed=unsandboxed
    )


def wait_seconds(arguments: Json, default_ms: int) -> float:
    milliseconds: int = arguments.get("timeout_ms") or default_ms
    if not 0 < milliseconds <= MAX_WAIT_MS:
        raise ToolError(f"`timeout_ms` must be between 1 and {MAX_WAIT_MS}.")
    return milliseconds / 1000


def _lasts(arguments: Json) -> bool:
    return bool(arguments.get("tty") or arguments.get("background"))
