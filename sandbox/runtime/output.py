"""A command's output in bounded memory."""

from collections import deque


class Output:
    """Keeps the head and the tail, `limit` bytes in all. None keeps everything."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._head: list[bytes] = []
        self._tail: deque[bytes] = deque()
        self._head_size = self._tail_size = self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        if self._limit is None:
            self._head.append(data)
            return
        if (room := self._limit // 2 - self._head_size) > 0:
            self._head.append(data[:room])
            self._head_size += len(self._head[-1])
            data = data[room:]
        self._tail.append(data)
        self._tail_size += len(data)
        while self._tail and self._tail_size - len(self._tail[0]) >= self._limit - self._head_size:
            self._tail_size -= len(self._tail.popleft())

    def peek(self) -> tuple[bytes, int]:
        """What is kept, with a line in place of the gap, and the size of the gap."""
        head, tail = b"".join(self._head), b"".join(self._tail)
        if self._limit is None or self._total <= self._limit:
            return head + tail, 0
        omitted = self._total - self._limit
        tail = tail[len(tail) - (self._limit - len(head)) :]
        return b"%b\n[... %d bytes omitted ...]\n%b" % (head, omitted, tail), omitted

    def take(self) -> tuple[bytes, int]:
        kept = self.peek()
        self._head, self._tail = [], deque()
        self._head_size = self._tail_size = self._total = 0
        return kept

    def end(self) -> bytes:
        """The last few lines."""
        pieces = [*self._head[-8:], *(self._tail[-n] for n in range(min(8, len(self._tail)), 0, -1))]
        return b"".join(piece[-1024:] for piece in pieces)
