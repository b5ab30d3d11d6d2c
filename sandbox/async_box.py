"""`AsyncSandbox`: a `Sandbox` for asyncio.

The event loop waits on each command's descriptors. The steps in between are `Sandbox`'s own, and as they can
block briefly, they run on a few threads that all commands share.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from policies.paths import StrPath
from policies.permissions import Grant, Permissions
from sandbox.box import MAX_OUTPUT, Args, Sandbox
from sandbox.kernel.tags import CLEAN_UP_SECONDS
from sandbox.process import Process, Sink
from sandbox.runtime.active_launcher import KILL_SECONDS
from sandbox.runtime.results import outcome
from sandbox.values import PIPE, Result

P = ParamSpec("P")
T = TypeVar("T")
WORKERS = 8


def _awaitable(
    method: Callable[Concatenate[Sandbox, P], T],
) -> Callable[Concatenate["AsyncSandbox", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncSandbox", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._in_thread(partial(method, self.sync, *args, **options))

    return call


class AsyncSandbox:
    """An async context manager. It takes the arguments of `Sandbox`, and has that as `sync`."""

    def __init__(self, permissions: Permissions, **options: Any) -> None:
        self.sync = Sandbox(permissions, **options)
        self._workers = ThreadPoolExecutor(WORKERS, "async-sandbox")  # they end when this is collected

    async def __aenter__(self) -> Self:
        try:
            await self._in_thread(self.sync.start)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Ends every process, also if this call is cancelled. It does not queue behind commands' steps."""
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.sync.close))

    read_file = _awaitable(Sandbox.read_file)
    write_file = _awaitable(Sandbox.write_file)
    write_files = _awaitable(Sandbox.write_files)
    list_dir = _awaitable(Sandbox.list_dir)
    update = _awaitable(Sandbox.update)
    stop_all = _awaitable(Sandbox.stop_all)

    async def run(
        self,
        args: Args,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        input: bytes | str | None = None,
        timeout: float | None = None,
        check: bool = False,
        text: bool = False,
        stderr: int = PIPE,
        on_output: Sink | None = None,
        max_output: int | None = MAX_OUTPUT,
        grants: Iterable[Grant] = (),
    ) -> Result:
        """As `Sandbox.run`. Cancelling it ends the command, as a time-out does, before the call returns."""
        start = partial(self.sync.spawn, args, cwd=cwd, env=env, input=input, stderr=stderr, grants=grants)
        start = partial(start, max_output=max_output, drain=False)
        cancelled = asyncio.get_running_loop().create_future()
        # A task of its own, so that a cancellation never lands in the middle of a step.
        task = asyncio.create_task(self._supervise(start, timeout, on_output, cancelled))
        try:
            return outcome(await asyncio.shield(task), timeout, check, text)
        except asyncio.CancelledError:
            cancelled.set_result(None)
            await asyncio.shield(asyncio.gather(task, return_exceptions=True))
            raise

    async def _supervise(
        self,
        start: Callable[[], Process],
        timeout: float | None,
        sink: Sink | None,
        cancelled: asyncio.Future[None],
    ) -> Result:
        if not (process := await self._in_thread(lambda: None if cancelled.done() else start())):
            raise asyncio.CancelledError
        process.awaited = True
        try:
            ended = await self._follow(process, timeout, sink, cancelled)
        finally:
            if process.returncode is None:
                await self._in_thread(process.ask_to_stop)
                if not await self._follow(process, CLEAN_UP_SECONDS):
                    await self._in_thread(process.kill)
                    await self._follow(process, KILL_SECONDS)
        result = await self._in_thread(lambda: process.collect(0))
        return result if ended else result._replace(returncode=None)

    async def _follow(
        self, process: Process, seconds: float | None, sink: Sink | None = None, *until: asyncio.Future[None]
    ) -> bool:
        """Moves its input and output. True if it exited in time."""
        loop = asyncio.get_running_loop()
        deadline = None if seconds is None else loop.time() + seconds
        while True:
            for piece in await self._in_thread(process.advance):
                if sink:
                    sink(piece)
            left = None if deadline is None else deadline - loop.time()
            if (
                process.returncode is not None
                or (left is not None and left <= 0)
                or any(f.done() for f in until)
            ):
                return process.returncode is not None
            ready, (readers, writers) = loop.create_future(), process.waits_on()
            wake = partial(_settle, ready)
            try:
                for fd in readers:
                    loop.add_reader(fd, wake)
                for fd in writers:
                    loop.add_writer(fd, wake)
                await asyncio.wait((ready, *until), timeout=left, return_when=asyncio.FIRST_COMPLETED)
            finally:  # before the next step, which may close them
                for fd in readers:
                    loop.remove_reader(fd)
                for fd in writers:
                    loop.remove_writer(fd)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
