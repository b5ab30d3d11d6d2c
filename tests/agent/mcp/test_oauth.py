import base64
import hashlib
import http.server
import json
import os
import subprocess
import threading
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest

from tests.support import mcp_server
from tests.support.driver import AGENT, Driver, agent, write_config
from tests.support.responses import call


class Protected(http.server.BaseHTTPRequestHandler):
    """An MCP server, and the authorization server that guards it."""

    def do_GET(self):
        base, (_, _, path, query, _) = self.server.base, urlsplit(self.path)
        if path == "/about":
            self.send(200, {"resource": f"{base}/mcp", "authorization_servers": [base]})
        elif path == "/.well-known/oauth-authorization-server":
            names = ("authorization", "token", "registration", "revocation")
            about = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            self.send(200, {"issuer": base, **about, **{f"{n}_endpoint": f"{base}/{n}" for n in names}})
        elif path == "/authorization":
            self.server.asked = asked = dict(parse_qsl(query))
            self.send(
                302, location=f"{asked['redirect_uri']}?{urlencode({'code': 'c', 'state': asked['state']})}"
            )
        else:
            self.send(405 if path == "/mcp" else 404)

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers.get("content-length", 0))).decode(), self.server
        if self.path == "/registration":
            self.send(201, json.loads(body) | {"client_id": "client"})
        elif self.path == "/token":
            self.issue(dict(parse_qsl(body)))
        elif self.path == "/revocation":
            server.access = server.refresh = None
            self.send(200)
        elif self.headers["authorization"] != f"Bearer {server.access}":
            self.send(401, **{"www-authenticate": f'Bearer resource_metadata="{server.base}/about"'})
        elif "id" in (request := json.loads(body)):
            self.send(200, {"jsonrpc": "2.0", "id": request["id"], **mcp_server.answer(request)})
        else:
            self.send(202)

    def issue(self, form):
        server = self.server
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        if (
            proof.decode().rstrip("=") != server.asked["code_challenge"]
            and form.get("refresh_token", "") != server.refresh
        ):
            return self.send(400, {"error": "invalid_grant"})
        server.access, server.refresh = os.urandom(12).hex(), os.urandom(12).hex()
        return self.send(
            200, {"access_token": server.access, "refresh_token": server.refresh, "token_type": "Bearer"}
        )

    def send(self, status, body=None, **headers):
        data = json.dumps(body).encode() if body else b""
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(data),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Protected) as server:
        server.base, server.access, server.refresh = f"http://127.0.0.1:{server.server_port}", None, None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_sign_in_is_used_refreshed_hidden_and_revoked(web, workspace):
    write_config(f'[mcp_servers.s]\nurl = "{web.base}/mcp"\n')
    stored = Path(os.environ["AGENT_HOME"], "mcp-auth.json")
    with Driver(workspace) as driver:
        driver.open()
        assert "agent mcp login" in driver.notices()
        command = [*AGENT, "mcp", "login", "s", "--no-browser"]
        with subprocess.Popen(command, cwd=workspace, stderr=subprocess.PIPE, text=True) as login:
            address = next(line for line in login.stderr if line.startswith("http"))
            httpx.get(address.strip(), follow_redirects=True, trust_env=False)
        assert login.returncode == 0
        assert json.loads(stored.read_text())["version"] == 1 and stored.stat().st_mode & 0o777 == 0o600
        driver.open(read="all")
        echoed, read = driver.turn(
            call("mcp__s__echo", text=web.access), call("shell", command=f"cat {stored}")
        )
        assert echoed == "[redacted]" and "access_token" not in read and "access_token" in stored.read_text()
        web.access = "expired"
        assert driver.turn(call("mcp__s__echo", text="refreshed")) == ["refreshed"]
        assert agent("mcp", "logout", "s", cwd=workspace).stdout == "Signed out.\n"
        assert web.refresh is None and "access_token" not in stored.read_text()
        assert "agent mcp login" in driver.turn(call("mcp__s__echo"))[0]
