"""Servers on loopback that stand for the outside world."""

import http.server
import select
import socket
import socketserver
import sys
import threading
from urllib.parse import urlsplit

from tests.support.needs import missing

REMOTE = "127.0.0.2"  # not the sandbox's own loopback address, so clients take it to the proxy


class Server(socketserver.ThreadingTCPServer):
    """Calls `handle(socket)` for each connection."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handle, host=REMOTE, tls=None):
        self.handle, self.tls, self.connections = handle, tls, 0
        try:
            super().__init__((host, 0), None)
        except OSError:
            if sys.platform == "darwin":
                missing(f"{host} needs `sudo ifconfig lo0 alias {host}`")
            raise
        self.host, self.port = self.server_address
        self.address = f"{self.host}:{self.port}"
        self.url = f"http{'s' if tls else ''}://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        self.connections += 1
        try:
            if self.tls:
                with self.tls.wrap_socket(request, server_side=True) as secured:
                    self.handle(secured)
            else:
                self.handle(request)
        except OSError:
            pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Pages(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(self)
        body = self.server.pages.get(urlsplit(self.path).path)
        self.answer(404 if body is None else 200, body or b"")

    def do_POST(self):
        self.server.requests.append(self)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (chunk := self.chunk()):
            body += chunk
        self.answer(200, body)

    def do_CONNECT(self):
        self.server.requests.append(self)
        self.close_connection = True
        with socket.create_connection(self.server.tunnel_to or self.server.server_address) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    do_HEAD = do_GET

    def chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if body.startswith(b"<a ") else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(Server):
    """Serves `pages` and echoes a POST. As a proxy it answers for every host itself, and dials no other."""

    def __init__(self, host=REMOTE, tls=None):
        self.pages, self.requests, self.tunnel_to = {"/": b"hello"}, [], None
        super().__init__(lambda connection: _Pages(connection, ("", 0), self), host, tls)


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
