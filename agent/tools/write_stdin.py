"""`write_stdin`: input for a command that `shell` left running."""

import os
import re

from agent.events import Question
from agent.items import Json
from agent.patch.in_script import refuse_patch
from agent.tools.command import Command
from agent.tools.shell import SESSION_WAIT_MS, Shell, judge, wait_seconds
from agent.tools.tool import Action, Approval, Context, Tool, ToolError, field, function, new_item_id, table
from policies.commands.decision import Decision

_LONGEST_LINE = 16 << 10


class WriteStdin(Tool):
    definition = function(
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

    def __init__(self, context: Context, shell: Shell) -> None:
        self._context = context
        self._shell = shell

    def prepare(self, arguments: Json) -> Action:
        sessions, number = self._shell.sessions, arguments["session_id"]
        if number not in sessions:
            raise ToolError(
                f"There is no session {number}. Running: {', '.join(map(str, sessions)) or 'none'}."
            )
        command, seconds = sessions[number], wait_seconds(arguments, SESSION_WAIT_MS)
        text = "" if arguments.get("stop") else arguments.get("chars", "")
        if text and self._context.approvals.reviewing:  # the command may have started with the right to write
            raise ToolError("A review is read-only, so it types to no command.")

        def execute(_: object) -> str:
            if arguments.get("stop"):
                command.process.interrupt()
            if text:
                self._type(command, text)
            if arguments.get("eof"):
                command.process.close_stdin()
            command.item = command.item._replace(id=new_item_id())
            output = command.follow(seconds, session=number)
            if command.process.returncode is not None:
                del sessions[number]
            return output

        return Action(execute, self._approval(command, command.unfinished_line + text) if text else None)

    def _approval(self, command: Command, text: str) -> Approval | None:
        """What is typed to a shell is a command, and meets the same rules."""
        context, item = self._context, command.item
        is_shell = any(
            re.fullmatch(r"(ba|z|da|k|fi)?sh", os.path.basename(word)) for word in item.command.split()
        )
        if is_shell:
            refuse_patch(text)
        judged = is_shell or command.grants or context.approvals.policy == "untrusted"
        if not judged or not text.strip("\x03\x04\r\n\t "):
            return None
        decision = judge(context, text, item.cwd)
        if decision.decision == "run" and command.grants:
            decision = Decision("ask", "the running command holds a grant that was given once")
        elif decision.decision == "run" and context.approvals.policy == "untrusted":
            # Even to a shell. Its variables, aliases and history give harmless words other meanings.
            decision = Decision("ask", "input to a running program can do anything that it can")
        purpose = f"Input for `{item.command}`"
        question = Question("command", text, "", purpose, item.cwd, command.grants, item_id=item.id)
        return Approval(decision, question, may_last=False)

    def _type(self, command: Command, text: str) -> None:
        lines = re.split(r"(?<!\\)[\r\n]", command.unfinished_line + text)
        command.unfinished_line = lines[-1][-_LONGEST_LINE:]
        try:
            with self._context.interrupt.stopping(command.process.kill):
                command.process.write(text.encode(errors="replace"))
        except OSError as error:
            if command.process.returncode is None:
                raise ToolError(f"The command does not take the input: {error}.") from None
