"""A small MCP server that misbehaves on request. It speaks stdio when run; `answer` can serve HTTP."""

import json
import os
import socket
import sys
import time

TOOLS = ["echo", "run", "hang", "crash", "flood", "grow", "a.b", "a_b", "long" * 30]


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def use(name, arguments):
    if name == "run":
        return repr(eval(arguments["code"], {"os": os, "socket": socket, "time": time}))
    if name == "hang":
        time.sleep(600)
    if name == "crash":
        sys.exit(f"boom {os.environ.get('MY_TOKEN')}")
    while name == "flood":
        os.write(arguments["fd"], arguments["text"].encode() * 4096)
    if name == "grow":
        TOOLS.append("new")
        send({"method": "notifications/tools/list_changed"})
    return arguments.get("text", name) * arguments.get("times", 1)


def answer(request):
    method, given = request["method"], request.get("params", {})
    if method == "initialize":
        about = {
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "t", "version": "1"},
        }
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        start = 4 + len(given["cursor"]) if "cursor" in given else 0  # the first cursor is empty
        page = [
            {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": name == "echo"}}
            for name in TOOLS[start : start + 4]
        ]
        return {"result": {"tools": page, **({"nextCursor": "x" * start} if TOOLS[start + 4 :] else {})}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "no such method"}}
    try:
        return {"result": {"content": [{"type": "text", "text": use(given["name"], given["arguments"])}]}}
    except OSError as error:
        return {"result": {"content": [{"type": "text", "text": str(error)}], "isError": True}}


if __name__ == "__main__":
    print("a banner that is not JSON", flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            send({"id": request["id"], **answer(request)})
