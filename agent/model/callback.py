"""The loopback listener that a browser is sent back to after a sign-in."""

from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Listener(ThreadingHTTPServer):
    """`offer` gets each requested address, and says whether it was the awaited one."""

    offer: Callable[[str], bool]

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def do_GET(self) -> None:
        taken = self.server.offer(self.path)
        self.send_response(200 if taken else 400)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(b"You can return to the terminal." if taken else b"This is not the sign-in.")

    def log_message(self, format: str, *arguments: object) -> None:
        pass  # the address holds the code
