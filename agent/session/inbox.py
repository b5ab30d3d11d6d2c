"""What arrives while the model works, and waits for its next step."""

from collections import deque


class Inbox:
    """Any thread adds, and one takes. A deque's ends and a set's `add` are atomic, so there is no lock."""

    def __init__(self) -> None:
        self.messages: deque[str] = deque()  # the user's
        self.notes: deque[str] = deque(maxlen=20)  # about commands in the background
        self._ports: set[int] = set()

    def unpublished(self, port: int) -> None:
        """Or the model would send the user to an address that they cannot open."""
        if port not in self._ports:
            self._ports.add(port)
            fix = "If they should, ask with `permissions.publish`."
            self.notes.append(f"A command listens on port {port}, which the user cannot open. {fix}")


def drain(queue: deque[str]) -> list[str]:
    return [queue.popleft() for _ in range(len(queue))]
