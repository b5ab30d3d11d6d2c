"""A scripted Responses server on loopback, for tests and benchmarks. It needs only the standard library.

Each POST to /responses takes the next step: a list of items, one item, a `Reply`, a fault (`status`, `cut`,
`stall`, `endless`), or a function from the parsed request to any of those.

    python tests/support/responses.py STEPS.json [PORT]    # prints its URL, and serves until stdin closes
"""

import itertools
import json
import socket
import sys
import threading
import time
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

MODEL = "scripted"
_ids = itertools.count(1)


def say(text):
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return _item("message", "msg", role="assistant", status="completed", content=[part])


def call(name, /, **arguments):
    return raw_call(name, json.dumps(arguments))


def raw_call(name, arguments):
    """A call whose arguments are any text, well formed or not."""
    return _item("function_call", "fc", call_id=f"call_{next(_ids)}", name=name, arguments=arguments)


def patch(text):
    """An apply_patch call, in the form that the request declares: freeform, or a function."""
    return _item("custom_tool_call", "ctc", call_id=f"call_{next(_ids)}", name="apply_patch", input=text)


def reasoning(text):
    summary = [{"type": "summary_text", "text": text}]
    return _item("reasoning", "rs", summary=summary, encrypted_content=f"sealed-{next(_ids)}")


def _item(kind, prefix, **fields):
    return {"type": kind, "id": f"{prefix}_{next(_ids)}", **fields}


def usage(input_tokens, cached=0, output_tokens=10):
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }


def events(items, input_tokens=100, cached=0, output_tokens=10):
    """The events of a whole response."""
    head = {"id": f"resp_{next(_ids)}", "object": "response", "model": MODEL}
    found = [{"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item.get("id")}
        empty = {key: [] for key in ("content", "summary") if key in item}
        found.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if item["type"] == "message":
            delta = {"type": "response.output_text.delta", "content_index": 0, **at}
            found += [delta | {"delta": part.get("text", "")} for part in item["content"]]
        delta = {"type": "response.reasoning_summary_text.delta", "summary_index": 0, **at}
        found += [delta | {"delta": part["text"]} for part in item.get("summary", ())]
        found.append({"type": "response.output_item.done", "output_index": index, "item": item})
    tail = {"status": "completed", "output": items, "usage": usage(input_tokens, cached, output_tokens)}
    found.append({"type": "response.completed", "response": head | tail})
    return [event | {"sequence_number": number} for number, event in enumerate(found)]


def frame(event):
    return f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode(
        errors="backslashreplace"
    )


class Reply(NamedTuple):
    """Items, with the token counts to report. By default the input is a quarter of the request's bytes."""

    items: list
    input_tokens: int | None = None
    cached: int = 0
    output_tokens: int = 10


class Stream(NamedTuple):
    """Exact bytes. After them the server ends the body ("end"), hangs up ("drop") or waits ("hold")."""

    chunks: Iterable[bytes]
    then: str = "end"


class Json(NamedTuple):
    body: object
    code: int = 200
    headers: tuple = ()


def status(code, error_code=None, message="scripted failure", headers=None, **fields):
    error = {"message": message, "type": error_code, "code": error_code, **fields}
    return Json({"error": error}, code, tuple((headers or {}).items()))


def overflow():
    return status(400, "context_length_exceeded", "Your input exceeds the context window of this model.")


def cut(items, after=-1):
    """Hangs up after that many events: by default, all but the last."""
    return Stream([frame(event) for event in events(items)[:after]], "drop")


def stall(items=(), after=-1):
    """Goes silent after that many events."""
    return Stream([frame(event) for event in events(list(items))[:after]], "hold")


def endless(text="x" * 65536):
    return Stream(itertools.repeat(frame({"type": "response.output_text.delta", "delta": text})))


class Times(NamedTuple):
    """By time.perf_counter(). A client's step is `times[n + 1].arrived - times[n].sent`."""

    arrived: float  # the request's last byte was read
    sent: float  # the reply was about to be written


class ResponsesServer:
    """`steps` may be any iterable, also an endless one; a list may be extended while the server runs.

    `compact` holds the steps of /responses/compact, which is otherwise missing. `routes` maps any other
    path to a JSON value, a `Json`, or a function from the request's bytes to either.
    """

    ROUTES = ("/responses",)

    def __init__(self, steps=(), *, compact=None, routes=None, port=0, tls=None):
        self.steps = steps
        self.raw, self.times, self.headers, self.paths = [], [], [], []  # of each POST to /responses
        self.compactions = []  # parsed bodies
        self.others = []  # (path, headers) of every other request
        self.connections = []
        self.routes = {"/v1/models": {"data": [{"id": MODEL, "owned_by": "tests"}]}, **(routes or {})}
        self.closing = threading.Event()
        self._steps, self._compact = iter(steps), None if compact is None else iter(compact)
        self._parsed, self._lock = [], threading.Lock()
        self._http = _Server(("127.0.0.1", port), _Handler)
        self._http.script = self
        self.port = self._http.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)

    @property
    def requests(self):
        with self._lock:
            self._parsed += map(json.loads, self.raw[len(self._parsed) :])
            return list(self._parsed)

    def offer(self, *names, **fields):
        self.routes["/v1/models"] = {"data": [{"id": name, **fields} for name in names]}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in self.connections:
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def answer(self, target, headers, body):
        arrived, path = time.perf_counter(), target.partition("?")[0]
        if path.endswith(self.ROUTES) and body:
            return self._respond(target, headers, body, arrived)
        self.others.append((target, headers))
        if path.endswith("/responses/compact") and self._compact:
            self.compactions.append(json.loads(body))
            step = _take(next(self._compact, _SPENT), body)
            whole = {"object": "response.compaction", "output": step, "usage": usage(len(body) // 4)}
            return Json(whole) if isinstance(step, list) else step
        route = self.routes.get(path, status(404, "not_found"))
        route = route(body) if callable(route) else route
        return route if isinstance(route, Json | Stream) else Json(route)

    def _respond(self, target, headers, body, arrived):
        with self._lock:
            step, index = next(self._steps, _SPENT), len(self.raw)
            self.times.append(Times(arrived, arrived))
            self.paths.append(target)
            self.headers.append(headers)
            self.raw.append(body)
        step = _take(step, body)
        if not isinstance(step, Json | Stream):
            reply = step if isinstance(step, Reply) else Reply(step)
            items = [_as_declared(item, body) for item in reply.items]
            tokens = len(body) // 4 if reply.input_tokens is None else reply.input_tokens
            step = Stream([self.stream(target, body, reply._replace(items=items, input_tokens=tokens))])
        self.times[index] = Times(arrived, time.perf_counter())
        return step

    def stream(self, target, body, reply):
        return b"".join(map(frame, events(*reply)))


_SPENT = status(410, "spent", "the script has no more steps")


def _take(step, body):
    step = step(json.loads(body)) if callable(step) else step
    return [step] if isinstance(step, dict) else step


def _as_declared(item, body):
    if item["type"] != "custom_tool_call" or b'"type":"custom"' in body:
        return item
    return call(item["name"], input=item["input"]) | {"call_id": item["call_id"]}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients may hang up
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.script.connections.append(self.connection)

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        step = self.server.script.answer(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        (self._send_json if isinstance(step, Json) else self._send_stream)(step)

    do_GET = do_POST

    def _send_json(self, step):
        body = step.body if isinstance(step.body, bytes) else json.dumps(step.body).encode()
        fields = [("Content-Type", "application/json"), ("Content-Length", len(body)), *step.headers]
        head = "".join(f"{name}: {value}\r\n" for name, value in fields)
        self.wfile.write(f"HTTP/1.1 {step.code} Scripted\r\n{head}\r\n".encode() + body)

    def _send_stream(self, step):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunks = (b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in step.chunks)
        wire = itertools.chain([head], chunks, [b"0\r\n\r\n"] if step.then == "end" else [])
        for piece in [b"".join(wire)] if isinstance(step.chunks, list) else wire:
            self.wfile.write(piece)
        if step.then == "hold":
            self.rfile.read(1)  # until the client or __exit__ hangs up
        self.close_connection = step.then != "end"


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        script = json.load(file)
    with ResponsesServer(script, port=int(sys.argv[2]) if sys.argv[2:] else 0) as server:
        print(server.url, flush=True)
        sys.stdin.read()
        print(json.dumps({"times": server.times, "bytes": [len(body) for body in server.raw]}))
