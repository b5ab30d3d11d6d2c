"""The protocol's reference servers from npm, and one made with the SDK, which speaks the newest protocol."""

import sys
import time

import pytest

from tests.support.api_schema import validator
from tests.support.driver import Driver
from tests.support.needs import need
from tests.support.responses import call

MODERN = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("modern")

@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="new")
    await context.notify_tools_changed()
    return context.protocol_version

server.run()
"""


def test_server_everything_works_through_a_thread(workspace, shared_data):
    with Driver(workspace) as driver:
        driver.open(mcp_servers={"all": {"command": need("mcp-server-everything")}})
        total, picture, wrong = driver.turn(
            call("mcp__all__get-sum", a=2, b=3),
            call("mcp__all__get-tiny-image"),
            call("mcp__all__get-sum", a="x"),
        )
    assert "5" in total
    assert picture[-1]["image_url"].startswith("data:image/png;base64,")
    assert wrong.startswith("Error")
    validator(shared_data).validate(driver.server.requests[-1])


def test_server_filesystem_cannot_write_outside_its_grant_though_its_arguments_allow_it(workspace, outside):
    table = {"command": need("mcp-server-filesystem"), "args": [str(outside), str(workspace)]}
    with Driver(workspace) as driver:
        driver.open(mcp_servers={"files": table | {"add_dirs": [str(outside)]}})
        writes = [
            call("mcp__files__write_file", path=f"{root}/note", content="hi") for root in (outside, workspace)
        ]
        *_, denied, allowed = driver.turn(*writes, call("mcp__files__list_allowed_directories"))
    assert (outside / "note").read_text() == "hi"
    assert str(workspace) in allowed
    assert "EROFS" in denied or "EACCES" in denied
    assert not (workspace / "note").exists()


@pytest.mark.slow
def test_a_server_of_both_protocols_gives_its_new_tools_when_asked(start):
    servers = start(s={"command": sys.executable, "args": ["-Ic", MODERN]})
    servers.use("grow")
    servers.list_again()
    assert servers.use("new") == ("new", False)


@pytest.mark.slow
def test_a_server_of_the_newest_protocol_alone_works_and_tells_of_changes(start):
    refusal = '{"jsonrpc": "2.0", "id": \\1, "error": {"code": -32601, "message": "no"}}'
    refuse = f"""echo "$first" | sed -E 's/.*"id":([0-9]+).*/{refusal}/'; cat > /dev/null"""
    serve = '{ echo "$first"; cat; } | "$@"'
    script = f"read -r first; case $first in *initialize*) {refuse};; *) {serve};; esac"
    servers = start(s={"command": "sh", "args": ["-c", script, "sh", sys.executable, "-Ic", MODERN]})
    assert servers.use("grow").output >= "2026"
    while "new" not in servers.status()[0].tools:
        time.sleep(0.01)
    assert servers.use("new") == ("new", False)
