"""Sends requests to one model, with sign-in and bounded retries. Its wire encodes them."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from agent.config import Settings
from agent.items import Json
from agent.model import catalog
from agent.model.dialects import after_refusal
from agent.model.errors import Aborted, ContextOverflow, ModelError, Transient, Unauthorized, redact
from agent.model.provider import Price, Provider
from agent.model.sse import EventParser
from agent.model.transport import Exchange, Transport
from agent.model.truncation import TruncationCheck
from agent.model.wires import WIRES
from agent.model.wires.base import OnDelta, Options, Request, Response
from agent.model.wires.responses import ResponsesWire
from sandbox.common.log import conceal, log

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 8.0  # seconds
MAX_WAIT = 120.0  # the longest Retry-After that is waited out
MAX_DURATION = 2 * 3600.0  # of one response

OnRetry = Callable[[str], None]


def _ignore(*arguments: object) -> None:
    pass


class Client:
    """One call at a time. Only `abort` is for other threads."""

    def __init__(self, provider: Provider, settings: Settings, *, cache_key: str) -> None:
        self.provider = provider
        self._options = _options(provider, settings, cache_key[:64])
        self._chosen_effort = settings.model_reasoning_effort
        self.wire = WIRES[provider.wire](provider, self._options)
        self._answered = False
        self._truncation = TruncationCheck(provider) if provider.dialect.truncates else None
        self._transport = Transport(provider.base_url)
        self._aborted = threading.Event()
        self._compacts = provider.dialect.compacts
        self._token = ""  # the last that `provider.token` gave
        self._streaming = False

    @cached_property
    def prices(self) -> tuple[Price, ...]:
        """Empty where the model's price is not known."""
        return self.provider.prices or catalog.look_up(self.provider).prices

    def respond(
        self,
        instructions: str,
        tools: Sequence[Json],
        items: Sequence[Json],
        *,
        on_delta: OnDelta = _ignore,
        on_retry: OnRetry = _ignore,
        output_schema: Json | None = None,
    ) -> Response:
        """A whole response or an error, so that a dropped stream never yields a call."""
        request = Request(instructions, tools, items, output_schema)

        def attempt() -> Response:
            body, limit = self.wire.encode(request), self.provider.context_limit
            if self._truncation:
                self._truncation.check(request, body, self._post_json)
            response = self._read(self._post(self.wire.route, body, "text/event-stream"), on_delta)
            used = response.usage.input_tokens + response.usage.output_tokens
            log(f"model: answered with {len(response.items)} items, {response.usage}")
            self._answered = True
            # Local servers call an answer complete when room runs out.
            if self.provider.dialect.small and 0 < limit <= used:
                raise ContextOverflow(f"the answer filled the context window of {limit} tokens", limit)
            if self._truncation:
                self._truncation.counted(body, response.usage.input_tokens)
            return response

        return self._priced(self._retry(attempt, on_retry))

    def compact(
        self, instructions: str, tools: Sequence[Json], items: Sequence[Json], *, on_retry: OnRetry = _ignore
    ) -> Response | None:
        """The history that replaces `items`, or None where the server's route for that does not work."""
        if not self._compacts or not isinstance(wire := self.wire, ResponsesWire):
            return None
        body = wire.encode_compaction(Request(instructions, tools, items))
        try:
            response = self._retry(
                lambda: wire.decode_compaction(self._post_json("responses/compact", body)), on_retry
            )
            if response.items:
                return self._priced(response)
        except ModelError as error:
            # The route is optional. Whatever is wrong with more than the route, a summary will meet too.
            log(f"model: no compaction route: {error}")
            if isinstance(error, ContextOverflow):
                return None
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

    def _priced(self, response: Response) -> Response:
        if response.usage.cost:  # the server's own figure
            return response
        cost = catalog.cost(self.prices, response.usage, response.cache_writes)
        return response._replace(usage=response.usage._replace(cost=cost))

    def _post(self, route: str, body: bytes, accept: str) -> Exchange:
        provider = self.provider
        headers = [*provider.headers, ("content-type", "application/json"), ("accept", accept)]
        if provider.token:
            self._token = provider.token("")
            conceal(self._token)
            headers += provider.key_headers(self._token)
        if provider.sign_in:
            headers.append(("session_id", self._options.cache_key))  # a plan finds its cache by this
        self._check_aborted()
        log(f"model: POST {provider.url(route)}, {len(body)} bytes for {provider.model}")
        exchange = self._transport.send(provider.url(route), headers, body)
        self._check_aborted()
        return exchange

    def _post_json(self, route: str, body: bytes) -> object:
        return self._post(route, body, "application/json").json(self.provider.idle_timeout)

    def _check_aborted(self) -> None:
        if self._aborted.is_set():
            raise Aborted

    def _read(self, exchange: Exchange, on_delta: OnDelta) -> Response:
        idle, decoder, parser = self.provider.idle_timeout, self.wire.decoder(on_delta), EventParser()
        chunk = exchange.read(idle)
        if exchange.status != 200 or chunk.startswith((b"{", b"[", b"<")):
            return decoder.whole(exchange.json(idle, chunk))
        self._streaming = True
        started = heard = time.monotonic()
        while True:
            self._check_aborted()
            events = parser.feed(chunk)
            for data in events:
                if response := decoder.take(data):
                    return response
            if not chunk and (response := decoder.end()):
                return response
            now = time.monotonic()
            heard = now if events else heard  # a proxy's comments do not show that the model is alive
            if not chunk or now - heard > idle:
                raise Transient("the stream stopped before the response was complete")
            if now - started > MAX_DURATION:
                raise ModelError(f"the response did not end within {MAX_DURATION / 3600:g} hours")
            chunk = exchange.read(heard + idle - now)

    def _retry(self, attempt: Callable[[], Response], on_retry: OnRetry) -> Response:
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
                if error.status in (401, 403) and self.provider.token and not renewed:
                    renewed = bool(self.provider.token(self._token))
                elif self._leave_out(error, on_retry):
                    self.wire = WIRES[self.provider.wire](self.provider, self._options)
                else:
                    failures[self._streaming] += 1
                    self._back_off(error, failures[self._streaming], on_retry)
            except BaseException:
                self._transport.hang_up()
                raise

    def _leave_out(self, error: ModelError, on_retry: OnRetry) -> bool:
        """Drops the option or feature that the server refused, where that is ours to change."""
        options = self._options
        if error.parameter == "reasoning.summary":  # OpenAI gives them only to organisations that it verified
            self._options = options._replace(summary=None)
        elif error.parameter == "reasoning.effort" and not self._chosen_effort:
            self._options = options._replace(effort=None)
        dialect = after_refusal(self.provider.dialect, error, answered=self._answered)
        if dialect == self.provider.dialect:
            return self._options != options
        on_retry(f"{self._describe(error)}\nGoing on without it")
        self.provider = self.provider._replace(dialect=dialect)
        return True

    def _describe(self, error: ModelError) -> str:
        provider = self.provider
        said = redact(str(error), [*provider.secrets, self._token])
        return f"{provider.name} ({provider.base_url}): {said}"

    def _back_off(self, error: ModelError, count: int, on_retry: OnRetry) -> None:
        """Waits for the next try, or raises the error in the user's terms."""
        provider = self.provider
        limit = provider.stream_retries if self._streaming else provider.request_retries
        message = self._describe(error)
        if isinstance(error, Unauthorized):
            message += f"\n{provider.key_fix}"
        elif isinstance(error, Transient):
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


def _options(provider: Provider, settings: Settings, cache_key: str) -> Options:
    known = provider.dialect.freeform_patch and provider.model.startswith(("gpt-5", "gpt-6"))
    effort = settings.model_reasoning_effort or ("medium" if known else None)  # left out, it can mean none
    summary = settings.model_reasoning_summary or ("auto" if known else None)
    return Options(cache_key, effort, None if summary == "none" else summary)
