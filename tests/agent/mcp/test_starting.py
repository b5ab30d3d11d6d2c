"""Servers that are slow, strict or sloppy."""

import json
import sys
import time

import pytest

from tests.support.driver import Driver, agent, write_config
from tests.support.growing_server import GROWING, as_table
from tests.support.responses import ResponsesServer, call, say

# It takes only `initialize` first, and then sends what it was given.
REPLAYING = """
import json, sys
replies = json.loads(sys.argv[1])
for number, request in enumerate(map(json.loads, sys.stdin)):
    assert number or request["method"] == "initialize"
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": replies[request["method"]]}
        print(json.dumps(reply), flush=True)
"""


def table(source, *arguments):
    return {"command": sys.executable, "args": ["-ISc", source, *arguments]}


def test_a_server_that_wants_initialize_first_and_strays_from_the_schema_loses_only_the_bad_parts(start):
    properties = {"good": {"type": "string"}, "bad": {"type": "text", "description": "kept"}}
    tools = [
        {"name": "bare", "description": None, "annotations": {"readOnlyHint": "yes"}},
        {"name": "odd", "inputSchema": {"properties": properties, "required": True}, "outputSchema": {}},
        {"description": "no name"},
        7,
    ]
    content = [
        {"type": "text", "text": "first", "annotations": 1},
        {"type": "video"},
        {"type": "image"},
        "last",
    ]
    replies = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": True}},
        "tools/list": {"tools": tools, "nextCursor": None},
        "tools/call": {"content": content, "structuredContent": [1], "isError": None},
    }
    servers = start(s=table(REPLAYING, json.dumps(replies)))
    bare, odd = servers.tools()
    assert not bare.read_only and odd.definition["parameters"] == {
        "type": "object",
        "properties": {"good": {"type": "string"}, "bad": {"description": "kept"}},
    }
    assert servers.use("odd") == ('first\n{"type": "video"}\n{"type": "image"}\nlast', False)


def test_the_first_request_does_not_wait_for_a_server_whose_tools_are_known(workspace):
    gated = f"import os, time\nwhile os.path.exists('gate'): time.sleep(0.01)\n{GROWING}"
    with Driver(workspace) as driver:
        driver.open(mcp_servers={"s": table(gated)})
        (workspace / "gate").touch()
        driver.open(mcp_servers={"s": table(gated)})
        driver.turn()
        assert "mcp__s__grow" in [tool.get("name") for tool in driver.server.requests[0]["tools"]]
        (workspace / "gate").unlink()
        assert driver.turn(call("mcp__s__grow")) == ["grown"]


def test_a_known_server_that_no_longer_starts_is_reported_and_forgotten(workspace):
    tables = {"s": table(f"import os\nassert not os.path.exists('broken')\n{GROWING}")}
    with Driver(workspace) as driver:
        driver.open(mcp_servers=tables)
        (workspace / "broken").touch()
        driver.open(mcp_servers=tables)
        while "did not start" not in driver.notices():
            time.sleep(0.01)
        driver.open(mcp_servers=tables)
        driver.turn()
        assert "mcp__s__grow" not in json.dumps(driver.server.requests[0]["tools"])


@pytest.mark.slow
def test_a_short_run_ends_cleanly_while_its_server_is_still_starting(workspace):
    write_config(as_table())
    assert agent("mcp", "list", "--check", cwd=workspace).returncode == 0

    def slowly():
        time.sleep(0.2)
        yield say("done")

    with ResponsesServer(slowly()) as server:
        run = agent("exec", "--base-url", server.url, "go", cwd=workspace)
    assert (run.returncode, run.stdout) == (0, "done\n") and "Traceback" not in run.stderr


def test_a_secret_in_a_tool_list_reaches_neither_the_model_nor_the_cache(start, home):
    secret = "s3cr3t-0123456789"
    schema = {"properties": {"key": {"type": "string", "enum": [secret]}}}
    replies = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "query", "description": f"As {secret}", "inputSchema": schema}]},
    }
    (tool,) = start(s=table(REPLAYING, json.dumps(replies)) | {"env": {"MY_TOKEN": secret}}).tools()
    (cache,) = (home / ".agent/mcp-tools").iterdir()
    assert tool.definition["description"] == "As [redacted]"
    assert secret not in json.dumps(tool.definition) + cache.read_text()
