"""`exec --patch-out`. Files are compared, so what the run committed, and where, does not matter."""

from collections.abc import Callable

from agent.events import TurnCompleted, TurnFailed
from agent.frontends.output_file import OutputFile
from agent.session import Session
from agent.worktrees import baseline, files

Ending = TurnCompleted | TurnFailed


def with_patch(session: Session, turn: Callable[[], Ending], file: OutputFile) -> Ending:
    """Runs the turn, and writes what it changed, also if it failed. An incomplete patch is a failure."""
    settings = session.settings
    with baseline.opened() as start:
        with files.read_only(settings, settings.project) as before:
            start.take(before)
        ending = turn()
        session.commands.stop_all()
        with files.read_only(settings, settings.project) as after:
            changes = start.compare(after)
    problem = file.write(changes.patch)
    if changes.left_out and not problem:
        problem = f"The patch was written, but lacks: {'; '.join(changes.left_out)}."
    if not problem:
        return ending
    if isinstance(ending, TurnFailed):
        return ending._replace(message=f"{ending.message} {problem}")
    return TurnFailed("error", problem, ending.usage)
