"""A private HTTPS service on loopback, which answers only to one token."""

import base64
import http.server
import socket
from urllib.parse import urlsplit

from sandbox.credentials import certificates
from tests.support.servers import REMOTE, Server

TOKEN = "ghp_Zq81mXw4TkRb27LcVn95HsYd63JfPa0GuEe1"


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class _Requests(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (chunk := self.chunk()):
            self.body += chunk
        self.server.requests.append(Seen(self))
        path = urlsplit(self.path).path
        page = self.server.pages.get(path)
        if path not in self.server.public and not self.signed_in():
            self.answer(401, b"who are you?", {"WWW-Authenticate": 'Basic realm="private"'})
        elif callable(page):
            page(self)
        else:
            self.answer(404 if page is None else 200, page or b"")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = handle_request

    def signed_in(self):
        scheme, _, token = self.headers.get(self.server.header, "").rpartition(" ")
        if scheme == "Basic":
            return self.server.token in base64.b64decode(token).decode(errors="replace").split(":", 1)
        return token == self.server.token

    def chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def answer(self, status, body, headers=None):
        kind = {b"<": "text/html", b"{": "application/json"}.get(body[:1], "application/octet-stream")
        self.send_response(status)
        for name, value in ({"Content-Type": kind, "Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Seen:
    def __init__(self, request):
        self.method, self.path, self.headers, self.body = (
            request.command,
            request.path,
            request.headers,
            request.body,
        )
        self.text = f"{request.requestline}\n{request.headers}{request.body.decode('latin-1')}"


class Service(Server):
    """A page is bytes, or a function of the request. Put `authority` in the file that SSL_CERT_FILE names."""

    def __init__(self, name=REMOTE, token=TOKEN, header="Authorization"):
        self.token, self.header = token, header
        self.pages, self.public, self.requests = {"/": b"private"}, set(), []
        self.authority, context = certificates.issue(name)
        super().__init__(lambda connection: _Requests(connection, ("", 0), self), tls=context)
        self.named = f"{name}:{self.port}"
        self.url = f"https://{self.named}"


def trust(monkeypatch, folder, *services):
    """Has the proxy trust these, as a user with a private authority would."""
    path = folder / "authorities.pem"
    with path.open("ab") as file:
        file.writelines(service.authority for service in services)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))


def resolve_to_loopback(monkeypatch, name):
    """For this process's proxy. Every other name is unknown."""
    real = socket.getaddrinfo

    def resolve(host, *args, **kwargs):
        return real(REMOTE if host == name else host, *args, **kwargs | {"flags": socket.AI_NUMERICHOST})

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
