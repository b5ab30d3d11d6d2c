"""Answers commands' DNS queries with made-up addresses. No query leaves the broker.

A connection to such an address goes to the gateway under its name. That decides, and only then looks it up.
"""

from __future__ import annotations

import _socket
import _thread
import os
import struct

PORT = 53
FIRST, COUNT = int.from_bytes(bytes([198, 18, 0, 1])), (1 << 17) - 2  # 198.18.0.0/15 is kept for tests
LOCALHOST = bytes([127, 0, 0, 1])
MAX_NAME = 253
PATIENCE = 30  # seconds for a TCP client to send its next query

# From RFC 1035.
_HEADER = struct.Struct("!2sHHHHH")
_RESPONSE = 0x8580  # authoritative, with recursion desired and available
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_ADDRESS_QUERY = b"\0\1\0\1"  # type A, class IN
_RECORD = b"\xc0\x0c" + _ADDRESS_QUERY + struct.pack("!IH", 3600, 4)  # for the name that was asked about
_LETTERS = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789-_")


class Resolver:
    """Safe from any thread. An address is never given to a second name."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._addresses: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}
        self._ports: dict[str, int] = {}  # of the UDP server on each address

    def name_of(self, address: bytes) -> str | None:
        with self._lock:
            return self._names.get(address)

    def udp_port(self, address: str) -> int:
        """Of a server on this loopback address, which starts at the first call."""
        with self._lock:
            if address not in self._ports:
                server = _socket.socket(
                    _socket.AF_INET6 if ":" in address else _socket.AF_INET, _socket.SOCK_DGRAM
                )
                server.bind((address, 0))
                _thread.start_new_thread(self._serve_udp, (server,))
                self._ports[address] = server.getsockname()[1]
            return self._ports[address]

    def _serve_udp(self, server: _socket.socket) -> None:
        while True:
            try:
                query, client = server.recvfrom(512)
                if reply := self.answer(query):
                    server.sendto(reply, client)
            except OSError:
                continue  # That client asks again.

    def serve_tcp(self, client: _socket.socket) -> None:
        try:
            client.settimeout(PATIENCE)
            received = b""
            while more := client.recv(4096):
                received += more
                while len(received) >= (end := 2 + int.from_bytes(received[:2])):
                    reply, received = self.answer(received[2:end]), received[end:]
                    client.sendall(len(reply).to_bytes(2) + reply)
        except OSError:
            pass  # The client has gone, or is silent.
        finally:
            client.close()

    def answer(self, query: bytes) -> bytes:
        """Empty if that is no query."""
        labels, at = [], _HEADER.size
        while at < len(query) and 0 < query[at] < 64:
            labels.append(query[at + 1 : (at := at + 1 + query[at])].lower())
        question = query[_HEADER.size : at + 5]
        if len(query) < at + 5 or query[at] or query[2] & 0xF8 or at - _HEADER.size > MAX_NAME + 1:
            return b""
        code, address = _NO_ERROR, b""
        if not labels or labels[-1] == b"invalid" or not _LETTERS.issuperset(b"".join(labels)):
            code = _NO_SUCH_NAME
        elif question.endswith(_ADDRESS_QUERY) and not (address := self._address(b".".join(labels).decode())):
            code = _SERVER_FAILURE
        header = _HEADER.pack(query[:2], _RESPONSE | code, 1, bool(address), 0, 0)
        return header + question + (_RECORD + address if address else b"")

    def _address(self, name: str) -> bytes:
        if name.rpartition(".")[2] == "localhost" or name == os.uname().nodename.lower():
            return LOCALHOST
        with self._lock:
            if name not in self._addresses and len(self._addresses) < COUNT:
                self._addresses[name] = address = (FIRST + len(self._addresses)).to_bytes(4)
                self._names[address] = name
            return self._addresses.get(name, b"")
