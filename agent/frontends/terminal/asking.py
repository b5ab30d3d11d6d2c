"""An open dialog, and the rule that keeps stray keys from answering it."""

from rich.text import Text

from agent.events import Question
from agent.frontends.terminal import views
from agent.frontends.terminal.channel import Dialog, Option
from agent.frontends.terminal.paint import ACCENT, FAINT, clip

QUIET_SECONDS = 0.5
LIST_LINES = 8


class Asking:
    """A question takes its keys only once it is on the screen, the input is empty and the keyboard is quiet.

    Until then, and again after any key that is not one of its own, keys go on typing a message.
    """

    def __init__(self, dialog: Dialog) -> None:
        self.dialog = dialog
        self.is_question = isinstance(dialog.subject, Question)
        self.armed = False
        self.explaining: Option | None = None  # a refusal, while its words are typed
        self.selected = 0

    def option_for(self, key: str) -> Option | None:
        return next((option for option in self.dialog.options if option.key == key.lower()), None)

    def matches(self, search: str) -> list[Option]:
        parts = search.lower().split()
        found = [
            option for option in self.dialog.options if all(part in option.label.lower() for part in parts)
        ]
        self.selected = max(0, min(self.selected, len(found) - 1))
        return found

    def lines(self, typed: str, width: int) -> list[Text]:
        if self.explaining:
            return [Text(), Text("What should the agent do instead?", "bold")]
        if not self.dialog.searchable:
            return [Text(), *views.options(self.dialog.options, width, armed=self.armed)]
        found = self.matches(typed)
        first = max(0, self.selected - LIST_LINES + 1)
        lines = []
        for at, option in enumerate(found[first : first + LIST_LINES], first):
            label = views.one_line(option.label)
            if at == self.selected:  # whole, since Enter may grant it
                lines += views.marked("▸", f"bold {ACCENT}", Text(label, f"bold {ACCENT}"), width)
            else:
                lines.append(clip(Text(f"  {label}"), width))
        return lines or [Text("  Nothing matches.", FAINT)]

    def hint(self, typed: str) -> str:
        if self.explaining:
            return "Enter refuses · Esc goes back"
        if self.dialog.searchable:
            return "Type to search · Enter picks · Esc cancels"
        if typed:
            return "To answer, first send (Enter) or clear (Ctrl-U) your message"
        if not self.armed:
            return ""
        return (
            "Press a key · Esc refuses and stops the turn"
            if self.is_question
            else "Press a key · Esc cancels"
        )
