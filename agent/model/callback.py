"""The loopback listener that a browser is sent back to after a sign-in."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def listening(offer: Callable[[str], bool]) -> Iterator[int]:
    """Yields the port. `offer` gets each requested address, and says whether it was the awaited one."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            taken = offer(self.path)
            self.send_response(200 if taken else 400)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(b"You can return to the terminal." if taken else b"This is not the sign-in.")

        def log_message(self, format: str, *arguments: object) -> None:
            pass  # the address holds the code

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
