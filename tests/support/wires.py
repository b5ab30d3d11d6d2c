"""The scripted server on every wire. Steps are the same whichever a request comes by.

`StrictServer` also refuses what Anthropic's API is documented to refuse, and keeps a prompt cache as it does.
"""

import hashlib
import json
import re

from tests.support.driver import Driver
from tests.support.responses import ResponsesServer, Stream, frame, status

ROUTES = {"responses": "/responses", "chat": "/chat/completions", "messages": "/messages"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)


def chat_events(reply):
    deltas = [{"role": "assistant"}]
    calls = [item for item in reply.items if item["type"] == "function_call"]
    for item in reply.items:
        deltas += [{"reasoning_content": part["text"]} for part in item.get("summary", ())]
        deltas += [{"content": part["text"]} for part in item.get("content", ())]
    for index, item in enumerate(calls):
        first = {
            "index": index,
            "id": item["call_id"],
            "type": "function",
            "function": {"name": item["name"]},
        }
        deltas.append({"tool_calls": [first]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": item["arguments"]}}]})
    choices = [{"delta": delta} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": "tool_calls" if calls else "stop"})
    usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
    usage["prompt_tokens_details"] = {"cached_tokens": reply.cached}
    return [*({"choices": [{"index": 0, **choice}]} for choice in choices), {"choices": [], "usage": usage}]


def chat_stream(events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events) + b"data: [DONE]\n\n"


def messages_events(reply, signature="signed", stop=None):
    usage = {"input_tokens": reply.input_tokens - reply.cached, "cache_read_input_tokens": reply.cached}
    found = [{"type": "message_start", "message": {"id": "msg", "content": [], "usage": usage}}]
    for index, item in enumerate(reply.items):
        if item["type"] == "function_call":
            block = {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": item["arguments"]}]
        elif item["type"] == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": item["summary"][0]["text"]}]
            deltas.append({"type": "signature_delta", "signature": signature})
        else:
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": item["content"][0]["text"]}]
        found.append({"type": "content_block_start", "index": index, "content_block": block})
        found += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        found.append({"type": "content_block_stop", "index": index})
    called = any(item["type"] == "function_call" for item in reply.items)
    ending = {"stop_reason": stop or ("tool_use" if called else "end_turn")}
    found.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": reply.output_tokens}})
    return [*found, {"type": "message_stop"}]


class WiresServer(ResponsesServer):
    ROUTES = (*ROUTES.values(), ":streamRawPredict")

    def stream(self, target, body, reply):
        if "/responses" in target:
            return super().stream(target, body, reply)
        if "/chat/" in target:
            return chat_stream(chat_events(reply))
        return b"".join(map(frame, messages_events(reply)))

    def cut(self, wire, reply, share):
        """That share of the reply's bytes, and then a hang-up."""
        whole = WiresServer.stream(self, ROUTES[wire], b"", reply)
        return Stream([whole[: max(1, int(len(whole) * share))]], "drop")


def outputs(request):
    """The text of each call's output, on any wire."""
    found = [item["output"] for item in request.get("input", ()) if "output" in item]
    for message in request.get("messages", ()):
        if message["role"] == "tool":
            found.append(message["content"])
        elif isinstance(message["content"], list):
            found += [block["content"] for block in message["content"] if block["type"] == "tool_result"]
    return list(map(str, found))


def blocks(request):
    """A Messages request as the API reads it: (role, block without its mark, whether it had one)."""
    flat = [("tools", tool) for tool in request.get("tools", ())]
    flat += [("system", block) for block in request.get("system", ())]
    flat += [(message["role"], block) for message in request["messages"] for block in message["content"]]
    return [
        (
            role,
            {key: value for key, value in block.items() if key != "cache_control"},
            "cache_control" in block,
        )
        for role, block in flat
    ]


def _prefixes(request):
    """A digest and a size for each prefix of the blocks."""
    digest, size, found = hashlib.sha256(), 0, []
    for role, block, _ in blocks(request):
        digest.update(text := json.dumps([role, block]).encode())
        found.append((digest.hexdigest(), (size := size + len(text)) // 4))
    return found


def broken_rule(request):
    flat, messages, prefixes = blocks(request), request["messages"], _prefixes(request)
    ids = [block["id"] for _, block, _ in flat if block.get("type") == "tool_use"]
    if [m["role"] for m in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
        return "roles must alternate, from user to user"
    if sum(marked for _, _, marked in flat) > 4:
        return "a maximum of 4 blocks with cache_control may be provided"
    if len(set(ids)) < len(ids) or not all(re.fullmatch("[A-Za-z0-9_-]{1,64}", each) for each in ids):
        return "tool_use ids must be unique and plain"
    if ids and not request.get("tools"):
        return "requests with tool_use blocks must define tools"
    for before, message in zip([{"content": []}, *messages], messages, strict=False):
        called = [block["id"] for block in before["content"] if block["type"] == "tool_use"]
        results = [block.get("tool_use_id") for block in message["content"]]
        if results[: len(called)] != called or any(results[len(called) :]) or not results:
            return "each tool_use needs its tool_result at the start of the next message"
    for place, (role, block, marked) in enumerate(flat):
        if block.get("type") == "text" and not block["text"].strip():
            return "text content blocks must contain non-whitespace text"
        if block.get("type") == "tool_use" and not isinstance(block["input"], dict):
            return "tool_use.input must be an object"
        if block.get("type") == "thinking":
            start = max(n for n in range(place) if flat[n][0] != role)
            if marked or block["signature"] != prefixes[start][0]:
                return "the thinking block is bound to a different conversation"
    return None


class StrictServer(WiresServer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.refusals, self.cache_reads, self._cached = [], [], set()

    def answer(self, target, headers, body):
        if target.endswith("/messages") and (rule := broken_rule(json.loads(body))):
            self.refusals.append(rule)
            return status(400, "invalid_request_error", rule)
        return super().answer(target, headers, body)

    def stream(self, target, body, reply):
        if not target.endswith("/messages"):
            return super().stream(target, body, reply)
        prefixes = _prefixes(request := json.loads(body))
        marks = [place for place, (_, _, marked) in enumerate(blocks(request)) if marked]
        reached = [prefix for mark in marks for prefix in prefixes[max(0, mark - 19) : mark + 1]]
        read = max((size for digest, size in reached if digest in self._cached), default=0)
        self._cached |= {prefixes[mark][0] for mark in marks}
        self.cache_reads.append((read, total := prefixes[-1][1]))
        reply = reply._replace(input_tokens=total, cached=read)
        return b"".join(map(frame, messages_events(reply, signature=prefixes[-1][0])))


class WireDriver(Driver):
    def __init__(self, workspace, wire):
        super().__init__(workspace)
        self.server._http.server_close()
        self.wire, self.server = wire, StrictServer(iter(self._next_step, None))

    def open(self, *arguments, **flags):
        return super().open(*arguments, **{"base_url": self.server.url + ROUTES[self.wire], **flags})

    def outputs(self):
        return outputs(self.server.requests[-1]) if self.server.raw else []
