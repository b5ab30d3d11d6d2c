"""The commands that put the model to work."""

import sys

from agent.cli.flags import Shared
from agent.config import Settings, checkouts
from policies import PolicyError
from policies.paths import agent_home

MAX_PROMPT_BYTES = 8 << 20


def converse(given: Shared, prompt: str | None = None, resume: str | None = None) -> int:
    settings = given.load()
    from agent.frontends import terminal

    if given.own.get("worktree") and not resume:
        settings = _in_new_worktree(settings)
    code = terminal.run(settings, prompt, given.images, resume)
    for checkout in checkouts.existing(checkouts.original(settings.project)):
        print(f"To bring over the changes in a worktree: agent apply {checkout.id}")
    return code


def resume(given: Shared) -> int:
    """Go on with a thread. With no ID, pick one from a list."""
    return converse(given, None, given.own.get("thread") or ("last" if "last" in given.own else ""))


def fork(given: Shared) -> int:
    """Open a copy of a thread. With no terminal, print its ID."""
    from agent.threads import branches
    from agent.threads.log import find_thread

    home, checkout = agent_home(), None
    parent = find_thread(home, given.workspace(), given.own.get("thread", "last"))
    if given.own.get("worktree"):
        checkout = checkouts.holding(_in_new_worktree(given._replace(cwd=parent.workspace).load()).project)
    thread = branches.fork(home, parent, given.own.get("before"), checkout)
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        return converse(given, None, thread)
    print(thread)
    return 0


def execute(given: Shared) -> int:
    """Run one task with nobody to ask. Read-only unless -s says otherwise."""
    from agent.frontends.headless import Job, run

    def load() -> tuple[Settings, str]:
        settings, task = given.load("exec"), _read_prompt(prompt)
        if worktree and job.resume:
            raise PolicyError("A thread goes on where it began, in a worktree too. Leave --worktree out.")
        by_default = settings.sources["sandbox_mode"] == "default" and not job.resume
        if (worktree or job.patch_out) and by_default and not settings.permissions.writable:
            raise PolicyError(
                "exec is read-only by default, so nothing would change. Add -s workspace-write."
            )
        return _in_new_worktree(settings) if worktree else settings, task

    prompt, worktree = given.own.pop("prompt", None), given.own.pop("worktree", False)
    job = Job(given.images, **given.own)
    return run(load, job)


def _in_new_worktree(settings: Settings) -> Settings:
    from agent.worktrees.worktree import Worktree

    return Worktree.new(settings).settings(settings)


def _read_prompt(prompt: str | None) -> str:
    """Stdin is read only when it is the prompt, so a silent pipe never holds a job up."""
    if prompt == "-" or (prompt is None and sys.stdin and not sys.stdin.isatty()):
        data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(data) > MAX_PROMPT_BYTES:
            raise PolicyError(
                f"The prompt is over {MAX_PROMPT_BYTES >> 20} MiB. Put it in a file, and name that."
            )
        prompt = data.decode("utf-8-sig", "replace")
    if not prompt or not prompt.strip():
        raise PolicyError('There is no prompt. Pass one: agent exec "fix the failing test", or - for stdin.')
    return prompt


def acp(given: Shared) -> int:
    """Serve an editor over the Agent Client Protocol, on stdin and stdout."""
    from agent.frontends.acp import serve

    return serve(given.flags, given.profile)
