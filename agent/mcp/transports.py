"""Transports for the SDK: a stdio server in a sandbox of its own, or HTTP. Both bound what is received."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import IO, Any, NamedTuple

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from agent.mcp import oauth
from agent.mcp.spec import Local, Remote
from agent.model.transport import is_loopback
from sandbox import Denial, Sandbox
from sandbox.redaction import Redactor, Stream

MAX_MESSAGE = 16 << 20  # bytes
MAX_UNASKED_BYTES = 64 << 20  # between two messages of ours
MAX_UNASKED_LINES = 20_000
KEPT_STDERR = 4096
GRACE = 0.3  # seconds in which a server whose input has closed may save its state
SIGN_IN = "Run `agent mcp login NAME`, or check bearer_token_env_var"


class Flood(Exception):
    def __init__(self) -> None:
        super().__init__("it sent too much output")


class Pipes(NamedTuple):
    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]


@contextmanager
def sandboxed(local: Local, on_denial: Callable[[Denial], None], redact: Redactor) -> Iterator[Pipes]:
    """Our ends of the running server's pipes. Leaving ends its whole tree."""
    with ExitStack() as stack:
        box = Sandbox(
            local.permissions,
            backend=local.backend,
            image=local.image,
            history=local.history,
            on_denial=on_denial,
            on_credential=local.on_credential,
            redact=redact,
        )
        stack.enter_context(box)
        with ExitStack() as lent:
            ours, theirs = [], []
            for mode in ("wb", "rb", "rb"):
                read, write = os.pipe()
                ours.append(stack.enter_context(open(write if mode == "wb" else read, mode, buffering=0)))
                theirs.append(read if mode == "wb" else write)
                lent.callback(os.close, theirs[-1])
            stdin, stdout, stderr = theirs
            process = box.spawn(local.argv, cwd=local.cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        yield Pipes(*ours)
        process.wait(GRACE)


class Stdio:
    """JSON-RPC, a line a message. The server's exit or a flood raises out of `streams`."""

    def __init__(self, pipes: Pipes, stderr: bytearray, redacted: Stream) -> None:
        self._pipes = pipes
        self._stderr, self._redacted = stderr, redacted
        self._bytes = self._lines = 0

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        arrive, inbound = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outbound, depart = anyio.create_memory_object_stream[SessionMessage]()
        with ExitStack() as stack:
            for stream in (arrive, inbound, outbound, depart):
                stack.enter_context(stream)
            stdout, stderr = (
                await _reader(self._pipes.stdout, stack),
                await _reader(self._pipes.stderr, stack),
            )
            stdin, _ = await asyncio.get_running_loop().connect_write_pipe(
                asyncio.Protocol, self._pipes.stdin
            )
            stack.callback(stdin.close)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, stdout, arrive)
                tasks.start_soon(self._write, stdin, depart)
                tasks.start_soon(self._keep_stderr, stderr)
                yield inbound, outbound
                tasks.cancel_scope.cancel()

    def _count(self, size: int, lines: int) -> None:
        self._bytes += size
        self._lines += lines
        if self._bytes > MAX_UNASKED_BYTES or self._lines > MAX_UNASKED_LINES:
            raise Flood

    async def _read(self, stdout: asyncio.StreamReader, arrive: Any) -> None:
        while line := await _line(stdout):
            self._count(len(line), 1)
            try:
                message = jsonrpc_message_adapter.validate_json(line, by_name=False)
            except ValueError:
                continue  # a banner, or a stray print
            await arrive.send(SessionMessage(message))
        await anyio.sleep(0.05)  # for the rest of its stderr
        raise EOFError("it exited")

    async def _write(self, stdin: asyncio.WriteTransport, depart: Any) -> None:
        async for outgoing in depart:
            if hasattr(outgoing.message, "method"):  # an answer to the server's own request earns it no room
                self._bytes = self._lines = 0
            if not stdin.is_closing():
                stdin.write(
                    outgoing.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
                )

    async def _keep_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(1 << 16):
            self._stderr += self._redacted.feed(chunk)
            del self._stderr[:-KEPT_STDERR]
            self._count(len(chunk), 0)


async def _reader(pipe: IO[bytes], stack: ExitStack) -> asyncio.StreamReader:
    reader = asyncio.StreamReader(MAX_MESSAGE)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    stack.callback(transport.close)
    return reader


async def _line(reader: asyncio.StreamReader) -> bytes:
    try:
        return await reader.readline()
    except ValueError:
        raise Flood from None


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_UNASKED_BYTES:
                raise Flood
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _cap(response: httpx2.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":  # it could unpack to any size
        raise ValueError("it compressed a reply unasked")
    response.stream = _Capped(response.stream)


async def _refuse_401(response: httpx2.Response) -> None:
    if response.status_code == 401:
        raise ValueError(f"it answered HTTP 401. {SIGN_IN}")


@asynccontextmanager
async def http(remote: Remote, redact: Redactor) -> AsyncIterator[tuple[Any, Any]]:
    has_token = any(name.lower() == "authorization" for name in remote.headers)
    auth = None if has_token else oauth.saved(remote.home, remote.url, redact)
    client = httpx2.AsyncClient(
        auth=auth,
        headers={**remote.headers, "accept-encoding": "identity"},
        timeout=None,  # each start and each call has a deadline of its own
        event_hooks={"response": [_cap] if auth else [_cap, _refuse_401]},  # a saved sign-in refreshes on 401
        trust_env=not is_loopback(httpx2.URL(remote.url).host),
    )
    async with (
        client,
        streamable_http_client(remote.url, http_client=client, max_sse_event_size=MAX_MESSAGE) as pair,
    ):
        yield pair
