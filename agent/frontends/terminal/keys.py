"""What each key does. Emacs-style editing comes from prompt_toolkit."""

from typing import Protocol

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.key_binding.bindings.search import accept_search

from agent.frontends.terminal.asking import Asking
from agent.frontends.terminal.driver import Driver
from agent.frontends.terminal.transcript import Transcript

LEAVE_HINT = "Ctrl-C again leaves"


class Screen(Protocol):
    """What the keys act on."""

    driver: Driver
    buffer: Buffer
    transcript: Transcript
    asking: Asking | None
    flash: str

    def clear(self) -> None: ...
    def show_briefly(self, text: str) -> None: ...
    async def edit_draft(self) -> None: ...


def bindings(screen: Screen) -> KeyBindings:
    keys, actions = KeyBindings(), _Actions(screen)
    typing = ~is_searching
    armed = Condition(lambda: bool(screen.asking and screen.asking.armed)) & typing
    picking = Condition(lambda: bool(screen.asking and screen.asking.dialog.searchable))
    empty = Condition(lambda: not screen.buffer.text)
    keys.add("enter", filter=typing)(actions.send)
    keys.add("c-j", filter=typing)(actions.new_line)
    keys.add("escape", "enter", filter=typing)(actions.new_line)
    keys.add("escape", filter=typing)(actions.escape)
    keys.add("escape", filter=is_searching, eager=True)(accept_search)
    keys.add("c-c", filter=typing)(actions.cancel)
    keys.add("<sigint>")(actions.cancel)
    keys.add("c-d", filter=typing & empty)(lambda _: screen.driver.finish())
    keys.add("c-o")(lambda _: screen.transcript.unfold())
    keys.add("c-l")(lambda _: screen.clear())
    keys.add("c-g", filter=typing)(actions.edit)
    keys.add("c-x", "c-e", filter=typing)(actions.edit)
    keys.add("s-tab", filter=typing & ~has_completions)(actions.switch_mode)
    keys.add("c-z")(lambda event: event.app.suspend_to_background())
    keys.add("tab", filter=has_completions)(actions.complete)
    keys.add("up", filter=picking)(lambda _: actions.move(-1))
    keys.add("down", filter=picking)(lambda _: actions.move(1))
    for key in "123456789nN":
        keys.add(key, filter=armed)(actions.choose)
    return keys


class _Actions:
    def __init__(self, screen: Screen) -> None:
        self._screen, self._buffer, self._driver = screen, screen.buffer, screen.driver

    def send(self, event: KeyPressEvent) -> None:
        asking, buffer = self._screen.asking, self._buffer
        state = buffer.complete_state
        if asking and asking.explaining:
            asking.dialog.settle(asking.explaining.value, buffer.text.strip())
            buffer.reset()
        elif asking and asking.dialog.searchable:
            if found := asking.matches(buffer.text):
                asking.dialog.settle(found[asking.selected].value)
        elif state and state.current_completion and not buffer.text.startswith("/"):
            buffer.complete_state = None
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif text := buffer.text.strip():
            buffer.reset(append_to_history=True)
            self._driver.submit(text)

    def new_line(self, event: KeyPressEvent) -> None:
        self._buffer.insert_text("\n")

    async def edit(self, event: KeyPressEvent) -> None:
        await self._screen.edit_draft()

    def switch_mode(self, event: KeyPressEvent) -> None:
        if self._driver.busy_since:
            self._screen.show_briefly("The mode changes between turns. Esc stops this one.")
        else:
            self._driver.submit("/plan")

    def complete(self, event: KeyPressEvent) -> None:
        if (state := self._buffer.complete_state) and state.completions:
            self._buffer.apply_completion(state.current_completion or state.completions[0])

    def move(self, by: int) -> None:
        if self._screen.asking:
            self._screen.asking.selected += by

    def choose(self, event: KeyPressEvent) -> None:
        asking = self._screen.asking
        if not asking or not (option := asking.option_for(event.data)):
            self._buffer.insert_text(event.data)
        elif option.wants_words:
            asking.explaining = option
        elif event.key_processor.input_queue:  # more came with it: it begins a paste, and is no answer
            self._buffer.insert_text(event.data)
        else:
            asking.dialog.settle(option.value)

    def escape(self, event: KeyPressEvent) -> None:
        asking = self._screen.asking
        if self._buffer.complete_state:
            self._buffer.cancel_completion()
        elif asking and asking.explaining:
            asking.explaining = None
            self._buffer.reset()
        else:
            self._stop()

    def cancel(self, event: KeyPressEvent) -> None:
        if self._screen.asking or self._driver.busy_since:
            self._stop()
        elif self._buffer.text:
            self._buffer.reset(append_to_history=True)
        elif self._screen.flash == LEAVE_HINT:
            self._driver.finish()
        else:
            self._screen.show_briefly(LEAVE_HINT)

    def _stop(self) -> None:
        asking = self._screen.asking
        if not asking or asking.is_question:
            self._driver.interrupt()
        if asking:
            asking.dialog.settle(None)
