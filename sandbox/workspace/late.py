"""The checks that wait for a command to end, because they would disturb it or cost too much at each event."""

from policies.paths import depth
from sandbox import files
from sandbox.git import gitindex, repository
from sandbox.workspace import quarantine
from sandbox.workspace.envfiles import EnvFiles
from sandbox.workspace.survey import SKIPPED, Blame, Survey, anybody


def check_indexes(survey: Survey, env: EnvFiles) -> None:
    while survey.indexes:
        _check_index(survey, env, survey.indexes.pop())


def check_git(survey: Survey, env: EnvFiles, *, ended: bool = True) -> None:
    """Unless a command of ours has just `ended`, a rebase may be another sandbox's, and still running."""
    check_indexes(survey, env)
    for path in list(survey.rebases):
        try:
            status = files.look(path)
            if (
                status
                and not ended
                and any(o.may_have_planted(path, status) for o in survey.others() if o.alive)
            ):
                continue
            if status:
                survey.judge(path, "rebase", status)
        except OSError:
            survey.locked.add(path.rpartition("/")[0])
        survey.rebases.discard(path)


def look_into_locked(survey: Survey, blame: Blame) -> None:
    """A command may have shut a folder to keep a plant from us."""
    seen: set[str] = set()
    while pending := sorted(survey.locked - seen):
        for folder in pending:
            seen.add(folder)
            try:
                with quarantine.opened(folder, survey.root_of(folder) or folder):
                    survey.visit(folder, blame, afresh=True)
                    survey.finish()
            except OSError:
                pass  # another user's, so commands cannot write it either
    survey.locked.clear()


def recheck(survey: Survey, writable: set[str], start: int, count: int) -> None:
    """Judges some of the guarded files again: a write through a memory map raises no event."""
    paths = [*survey.passed, *survey.originals]
    for at in range(start, start + min(count, len(paths))):
        if depth(path := paths[at % len(paths)], writable):
            survey.visit(path, anybody)
    survey.finish()


def settle_deferred(survey: Survey, blame: Blame) -> None:
    for path in list(survey.deferred):
        survey.visit(path, blame)
    survey.finish()


def _check_index(survey: Survey, env: EnvFiles, git_folder: str) -> None:
    index = gitindex.load(git_folder, repository.common_folder(git_folder), SKIPPED)
    for top in [top for top, folder in survey.tops.items() if folder == git_folder]:
        survey.reread_settings(anybody, [top])  # it may have come to share the user's settings
        env.staged_by_command(top, index)
        for name in index.gitlinks:
            if survey.root_of(path := files.real(f"{top}/{name}")):
                survey.keep_clear(path)
    survey.finish()
