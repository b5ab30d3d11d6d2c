"""A streaming, stateless Responses client, with bounded retries."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

from agent.model import stream, truncation
from agent.model.dialects import after_refusal
from agent.model.errors import Aborted, ContextOverflow, ModelError, Transient, classify, redact
from agent.model.provider import Provider
from agent.model.request import History, declare, encode
from agent.model.sse import EventParser
from agent.model.stream import Assembler, Item, OnDelta, Response
from agent.model.transport import Exchange, Transport
from sandbox.common.log import conceal, log

if TYPE_CHECKING:
    from agent.config import Settings

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 8.0  # seconds
MAX_WAIT = 120.0  # the longest Retry-After that is waited out
MAX_DURATION = 2 * 3600.0  # of one response


def _ignore(*arguments: object) -> None:
    pass


class Client:
    """One call at a time. Only `abort` is for other threads."""

    def __init__(self, provider: Provider, settings: "Settings", *, cache_key: str) -> None:
        self.provider = provider
        self._cache_key = cache_key[:64]
        self._reasoning = _reasoning(provider, settings)
        self._chosen_effort = settings.model_reasoning_effort
        self._history = History(provider.dialect)
        self._tools: Sequence[Item] = ()
        self._declared: list[Item] = []  # those tools, in the dialect's terms
        self._answered = False
        self._estimate = truncation.Estimate()
        self._transport = Transport(provider.base_url)
        self._aborted = threading.Event()
        self._compacts = provider.dialect.compacts
        self._token = ""  # of the sign-in
        self._streaming = False

    def respond(
        self,
        instructions: str,
        tools: Sequence[Item],
        items: Sequence[Item],
        *,
        on_delta: OnDelta = _ignore,
        on_retry: Callable[[str], None] = _ignore,
        output_schema: dict[str, Any] | None = None,
    ) -> Response:
        """A whole response or an error, so that a dropped stream never yields a call."""
        fields: dict[str, Any] = {"store": False, "stream": True}
        if tools:
            fields |= {"tool_choice": "auto", "parallel_tool_calls": True}
        if output_schema is not None:
            # Strict mode refuses most schemas as people write them. The caller checks the answer.
            form = {"type": "json_schema", "name": "answer", "schema": output_schema, "strict": False}
            fields["text"] = {"format": form}

        def attempt() -> Response:
            dialect = self.provider.dialect
            sealed = dialect.thinks and dialect.reasoning == "encrypted"
            include = {"include": ["reasoning.encrypted_content"]} if sealed else {}
            body = self._body(instructions, tools, items, fields | include)
            limit = self.provider.context_limit
            if dialect.truncates and self._estimate.most(body) > limit:
                self._rehearse(body)
            response = self._read(self._post("responses", body, "text/event-stream"), on_delta)
            used = response.usage.input_tokens + response.usage.output_tokens
            log(f"model: answered with {len(response.items)} items, {response.usage}")
            self._answered = True
            # Local servers call an answer complete when room runs out.
            if dialect.small and 0 < limit <= used:
                raise ContextOverflow(f"the answer filled the context window of {limit} tokens", limit)
            self._estimate.counted(body, response.usage.input_tokens)
            return response

        return self._retry(attempt, on_retry)

    def compact(
        self,
        instructions: str,
        tools: Sequence[Item],
        items: Sequence[Item],
        *,
        on_retry: Callable[[str], None] = _ignore,
    ) -> Response | None:
        """The history that replaces `items`, or None where the server has no such route."""

        def attempt() -> Response:
            body = self._body(instructions, tools, items, {})
            reply = self._post("responses/compact", body, "application/json").json(self.provider.idle_timeout)
            kept = [item for item in stream.output(reply) if item["type"] != "additional_tools"]
            return Response(kept, stream.usage(reply))

        try:
            if self._compacts and (response := self._retry(attempt, on_retry)).items:
                return response
        except ModelError as error:
            # Gateways and narrow keys refuse the route in every way, and a summary may still work.
            if isinstance(error, ContextOverflow) or error.status in (0, 408, 429):
                raise
        self._compacts = False
        return None

    def abort(self) -> None:
        """The call in flight raises `Aborted` at once, and so does each later one until `reset`."""
        self._aborted.set()
        self._transport.hang_up()

    def reset(self) -> None:
        self._aborted.clear()

    def close(self) -> None:
        self._aborted.set()
        self._transport.close()

    def _body(self, instructions: str, tools: Sequence[Item], items: Sequence[Item], extra: Item) -> bytes:
        dialect = self.provider.dialect
        if len(tools) != len(self._tools) or not all(map(is_, tools, self._tools)):
            self._tools, self._declared = tuple(tools), declare(tools, dialect)
        declared, encoded = self._declared, self._history.encoded(items)
        if dialect.tools_in_input:
            carried = [tool for tool in declared if tool["type"] != "web_search"]
            declared = [tool for tool in declared if tool["type"] == "web_search"]
            if carried:
                carrier = {"type": "additional_tools", "role": "developer", "tools": carried}
                encoded = [encode(carrier), *encoded]
        fields = {"model": self.provider.model, "instructions": instructions, "tools": declared, **extra}
        fields["prompt_cache_key"] = self._cache_key
        if self._reasoning:
            fields["reasoning"] = self._reasoning
        return b"".join((encode(fields)[:-1], b',"input":[', b",".join(encoded), b"]}"))

    def _post(self, route: str, body: bytes, accept: str) -> Exchange:
        headers = [*self.provider.headers, ("content-type", "application/json"), ("accept", accept)]
        if self.provider.sign_in:
            from agent.model import signin

            self._token = signin.access_token(self.provider.sign_in)
            conceal(self._token)
            headers.append(("authorization", f"Bearer {self._token}"))
            headers.append(("session_id", self._cache_key))  # a plan's requests find their cache by this
        self._check_aborted()
        log(f"model: POST {self.provider.url(route)}, {len(body)} bytes for {self.provider.model}")
        exchange = self._transport.send(self.provider.url(route), headers, body)
        self._check_aborted()
        return exchange

    def _rehearse(self, body: bytes) -> None:
        exchange = self._post("/api/chat", truncation.rehearsal(body), "application/json")
        try:
            exchange.json(self.provider.idle_timeout)
        except ContextOverflow as error:
            limit = self.provider.context_limit or None
            raise ContextOverflow(
                f"{error}\nOLLAMA_CONTEXT_LENGTH sets the server's window.", limit
            ) from None
        except ModelError as error:
            # A call that is cut short after one token fails to parse, by which time the prompt has fitted.
            if error.status != 500:
                raise

    def _check_aborted(self) -> None:
        if self._aborted.is_set():
            raise Aborted

    def _read(self, exchange: Exchange, on_delta: OnDelta) -> Response:
        idle, assembler, parser = self.provider.idle_timeout, Assembler(on_delta), EventParser()
        chunk = exchange.read(idle)
        if exchange.status != 200 or chunk.startswith((b"{", b"<")):
            return _unstreamed(exchange.json(idle, chunk), assembler)
        self._streaming = True
        started = heard = time.monotonic()
        while True:
            self._check_aborted()
            events = parser.feed(chunk)
            for data in events:
                if response := assembler.take(data):
                    return response
            now = time.monotonic()
            heard = now if events else heard  # a proxy's comments do not show that the model is alive
            if not chunk or now - heard > idle:
                raise Transient("the stream stopped before the response was complete")
            if now - started > MAX_DURATION:
                raise ModelError(f"the response did not end within {MAX_DURATION / 3600:g} hours")
            chunk = exchange.read(heard + idle - now)

    def _retry(self, attempt: Callable[[], Response], on_retry: Callable[[str], None]) -> Response:
        failures = {False: 0, True: 0}  # before a stream began, and within one
        renewed = False
        while True:
            self._streaming = False
            try:
                return attempt()
            except ModelError as error:
                log(f"model: failed with status {error.status}: {self._describe(error)}")
                self._transport.hang_up()
                self._check_aborted()
                if error.status == 401 and self.provider.sign_in and not renewed:
                    from agent.model import signin

                    renewed = bool(signin.access_token(self.provider.sign_in, refused=self._token))
                    continue
                if self._mend(error, on_retry):
                    continue
                failures[self._streaming] += 1
                self._back_off(error, failures[self._streaming], on_retry)
            except BaseException:
                self._transport.hang_up()
                raise

    def _mend(self, error: ModelError, on_retry: Callable[[str], None]) -> bool:
        """Leaves out what the server refused, where that is ours to change."""
        if error.parameter == "reasoning.summary":  # OpenAI gives them only to organisations that it verified
            return bool(self._reasoning.pop("summary", None))
        if error.parameter == "reasoning.effort" and not self._chosen_effort:
            return bool(self._reasoning.pop("effort", None))
        dialect = after_refusal(self.provider.dialect, error.parameter, str(error))
        if self._answered or dialect == self.provider.dialect:  # after an answer, the tools stay as they are
            return False
        on_retry(f"{self._describe(error)}\nGoing on without it")
        self.provider = self.provider._replace(dialect=dialect)
        self._history, self._tools, self._declared = History(dialect), (), []
        if not dialect.thinks:
            self._reasoning.clear()
        return True

    def _describe(self, error: ModelError) -> str:
        provider = self.provider
        said = redact(str(error), [*provider.secrets, self._token])
        return f"{provider.name} ({provider.base_url}): {said}"

    def _back_off(self, error: ModelError, count: int, on_retry: Callable[[str], None]) -> None:
        """Waits for the next try, or raises the error in the user's terms."""
        provider = self.provider
        limit = provider.stream_retries if self._streaming else provider.request_retries
        message = self._describe(error)
        if isinstance(error, Transient):
            if (error.delay or 0) > MAX_WAIT:
                message += f"\nThe server asks for a wait of {error.delay:.0f} s: try again then."
            elif count > limit:
                message += f"\nGave up after {count} attempts: check that the server is up, and try again."
            else:
                backoff = min(FIRST_BACKOFF * 2 ** min(count - 1, 16), MAX_BACKOFF) * random.uniform(0.75, 1)
                delay = backoff if error.delay is None else error.delay * random.uniform(1, 1.1)
                log(f"model: retry {count} of {limit} in {delay:.1f} s")
                on_retry(f"{message}; retry {count} of {limit} in {delay:.1f} s")
                self._aborted.wait(delay)
                return
        error.args = (message,)
        raise error from None


def _unstreamed(reply: Any, assembler: Assembler) -> Response:
    """Some gateways ignore `stream`, or send an error with status 200."""
    if isinstance(reply, dict) and reply.get("error"):
        raise classify(reply)
    if isinstance(reply, dict) and "output" in reply:
        return assembler.finish(reply)
    raise ModelError("the reply is not from a Responses API: check the base URL, which usually ends in /v1")


def _reasoning(provider: Provider, settings: "Settings") -> dict[str, str]:
    if not provider.dialect.thinks:
        return {}
    known = provider.dialect.freeform_patch and provider.model.startswith(("gpt-5", "gpt-6"))
    effort = settings.model_reasoning_effort or ("medium" if known else None)  # left out, it can mean none
    summary = settings.model_reasoning_summary or ("auto" if known else None)
    chosen = {"effort": effort, "summary": None if summary == "none" else summary}
    return {key: value for key, value in chosen.items() if value}
