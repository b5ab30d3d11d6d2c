"""What arrives while the model works, and waits for its next step."""

from collections import deque


class Inbox:
    """Any thread adds, and one takes. A deque's ends are atomic, so there is no lock."""

    def __init__(self) -> None:
        self.messages: deque[str] = deque()  # the user's
        self.denials: deque[str] = deque(maxlen=20)  # of commands in the background


def drain(queue: deque[str]) -> list[str]:
    return [queue.popleft() for _ in range(len(queue))]
