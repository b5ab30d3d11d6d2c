"""`shell`: a command, under the sandbox and the approval policy."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from agent.events import CommandExecution, ItemCompleted, Question
from agent.items import Json
from agent.tools.command import Command, as_script
from agent.tools.command_output import CommandOutput, Logs
from agent.tools.tool import Action, Approval, Context, Tool, ToolError, field, function, new_item_id, table
from policies import Grant, Permissions
from policies.commands.decision import Decision, decide, decide_grants
from policies.grants import make_grant, needed
from policies.paths import beneath, resolve, search_path_without
from policies.services import SHARES
from sandbox import DEVNULL, PIPE, STDOUT, Sandbox
from sandbox.denials import describe, path_denial
from sandbox.journal.results import listed

DEFAULT_TIMEOUT_MS = 300_000
SESSION_WAIT_MS = 1000
MAX_WAIT_MS = 24 * 3600 * 1000
MAX_SESSIONS = 64
MAX_GRANTS = 32
_MAX_RERUNS = 5
_NOT_FOUND = 127
_NOT_ON_PATH = "Outside the sandbox, PATH has no writable folder. Name a program in one by its path."

_STRINGS = field("array", items=field("string"))
_GRANT_KINDS = {
    "read": "read",
    "write": "write",
    "hosts": "host",
    "ports": "port",
    "env": "env",
    "publish": "publish",
    "sockets": "socket",
    "share": "share",
    "credentials": "credential",
}
_PERMISSIONS = table(
    read=_STRINGS,
    write=_STRINGS,
    hosts=_STRINGS,
    ports=field("array", items=field("integer")),
    env=_STRINGS,
    publish=field("array", items=field("integer")),
    sockets=_STRINGS,
    share=field("array", items=field("string", enum=list(SHARES))),
    credentials=_STRINGS,
    unsandboxed=field("boolean"),
)
_DEFINITION = function(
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


class Shell(Tool):
    definition = _DEFINITION

    def __init__(self, context: Context, output_limit: int) -> None:
        self.sessions: dict[int, Command] = {}
        self.output_limit = output_limit
        self._logs = Logs(context.box)
        self._context = context
        self._numbers = itertools.count(1)

    def close(self) -> None:
        self._logs.close()

    def parallel(self, arguments: Json) -> bool:
        if not arguments.keys() <= {"command", "workdir", "timeout_ms", "justification"}:
            return False
        decision = judge(self._context, arguments["command"], self._workdir(arguments))
        return decision.decision == "run" and decision.read_only

    def prepare(self, arguments: Json) -> Action:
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

        def execute(once: tuple[Grant, ...]) -> str | Action:
            if unsandboxed:
                return self._run_unconfined(item, arguments)
            command, output = self.execute(item, arguments, once)
            return self._offer_rerun(command, output, arguments, _MAX_RERUNS)

        def declined(reason: str) -> str:
            context.emit(ItemCompleted(item._replace(aggregated_output=reason, status="declined")))
            return reason

        approval = Approval(decision, question._replace(item_id=item.id))
        return Action(execute, approval, changes=not decision.read_only, declined=declined)

    def execute(
        self,
        item: CommandExecution,
        arguments: Json,
        grants: tuple[Grant, ...] = (),
        box: Sandbox | None = None,
    ) -> tuple[Command, str]:
        """Runs a command that is authorized already."""
        context = self._context
        context.interrupt.check()
        session = self._new_session() if _lasts(arguments) else None
        seconds = wait_seconds(arguments, SESSION_WAIT_MS if session else DEFAULT_TIMEOUT_MS)
        collected = CommandOutput(self._logs, self.output_limit)
        try:
            process = (box or context.box).spawn(
                arguments["command"]
                if box
                else _without_login(arguments["command"], context.box.permissions),
                cwd=item.cwd,
                stdin=PIPE if session else DEVNULL,
                stderr=STDOUT,
                tty=arguments.get("tty", False),
                grants=grants,
                max_output=self.output_limit,
                drain=bool(session),
                tee=collected.add,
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
        command = Command(context, process, item, collected)
        command.grants = grants
        output = command.follow(seconds, session=session)
        if session and process.returncode is None:
            self.sessions[session] = command
        context.seen.learn(context.box, item.command, item.cwd, output)
        return command, output

    def _run_unconfined(self, item: CommandExecution, arguments: Json) -> str:
        with self._context.outside_sandbox(), self._unconfined() as box:
            command, output = self.execute(item, arguments, (), box)
        return f"{_NOT_ON_PATH}\n{output}" if command.process.returncode == _NOT_FOUND else output

    def _offer_rerun(self, command: Command, output: str, arguments: Json, reruns: int) -> str | Action:
        """`on-failure`: offers what would lift the denials. A yes rolls the command back and reruns it."""
        context, item, held = self._context, command.item, command.grants
        if context.approvals.policy != "on-failure" or not reruns:
            return output
        permissions = context.box.permissions
        grants = tuple(
            g for g in command.grants_that_would_help() if g not in held and needed(g, permissions)
        )
        if not grants or command.process.returncode is None or context.interrupt.reason:
            return output
        decision = decide_grants(grants, permissions, "on-failure")
        if decision.decision == "ask":
            reason = "the sandbox blocked this command; with this grant it runs again"
            decision = decision._replace(reason=reason)

        def rerun(once: tuple[Grant, ...]) -> str | Action:
            left = context.box.roll_back(command.process)
            again, text = self.execute(item._replace(id=new_item_id()), arguments, held + once)
            if left:
                text = f"This is a second run. Not put back after the first: {listed(left)}\n{text}"
            return self._offer_rerun(again, text, arguments, reruns - 1)

        question = Question("command", item.command, "", cwd=item.cwd, grants=grants, item_id=item.id)
        return Action(rerun, Approval(decision, question), declined=lambda reason: f"{reason}\n{output}")

    def _workdir(self, arguments: Json) -> str:
        return (
            resolve(arguments["workdir"], self._context.cwd)
            if arguments.get("workdir")
            else self._context.cwd
        )

    def _requested(self, arguments: Json, cwd: str) -> tuple[tuple[Grant, ...], bool]:
        """What the model asked for, less what it has already."""
        asked, permissions = arguments.get("permissions", {}), self._context.box.permissions
        if not permissions.confined:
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
        planted += confined.others_write
        variables = dict(confined.environment.set)
        variables["PATH"] = search_path_without(planted, variables.get("PATH") or os.environ.get("PATH", ""))
        keep = tuple(name for name in confined.environment.keep if name != "PATH")
        environment = confined.environment._replace(set=tuple(variables.items()), keep=keep)
        with Sandbox(unconfined._replace(environment=environment), redact=self._context.box.redact) as box:
            yield box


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


def _without_login(command: str | list[str], permissions: Permissions) -> str | list[str]:
    """Models write `bash -lc` by habit. In the sandbox only the system's profile runs, and it resets PATH."""
    if permissions.confined and len(command) == 3 and command[0].endswith("sh") and command[1] == "-lc":
        return [command[0], "-c", command[2]]
    return command


def _lasts(arguments: Json) -> bool:
    return bool(arguments.get("tty") or arguments.get("background"))
