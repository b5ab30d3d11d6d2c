"""An MCP server that starts in a few milliseconds, as source for `python -c`."""

import json
import sys

# It gains a tool, and announces it, whenever one is called.
GROWING = """
import json, sys
tools = ["grow"]
def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)
for request in map(json.loads, sys.stdin):
    method = request.get("method")
    if method == "initialize":
        result = {"protocolVersion": request["params"]["protocolVersion"],
                  "serverInfo": {"name": "s", "version": "1"},
                  "capabilities": {"tools": {"listChanged": True}}}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in tools]}
    elif method == "tools/call":
        tools.append(f"a{len(tools)}")
        send(method="notifications/tools/list_changed")
        result = {"content": [{"type": "text", "text": "grown"}]}
    else:
        "id" in request and send(id=request["id"], error={"code": -32601, "message": "unknown"})
        continue
    send(id=request["id"], result=result)
"""


def as_table(source=GROWING):
    command, arguments = json.dumps(sys.executable), json.dumps(["-IS", "-c", source])
    return f"[mcp_servers.s]\ncommand = {command}\nargs = {arguments}\n"
