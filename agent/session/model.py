"""A thread's model: which one it is, what it has used, and what it is told between turns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent import events as e
from agent.config import Settings
from agent.context.briefing import Briefing
from agent.context.images import ImageError
from agent.context.skills import Skill
from agent.conversation import Conversation
from agent.interrupt import Interrupt, Stopped
from agent.items import Json, note
from agent.model import Aborted, Client, ModelError, Provider, check_model, list_models, resolve
from agent.session.policy import Policy
from agent.session.reporter import Reporter
from agent.threads import resume
from agent.threads.jsonl import StorageError
from agent.threads.log import Thread
from agent.tools.tool import ToolError
from policies import PolicyError
from sandbox import SandboxError


class Model:
    def __init__(
        self,
        client: Client,
        thread: Thread,
        policy: Policy,
        reporter: Reporter,
        interrupt: Interrupt,
        *,
        new_briefing: Callable[[], Briefing],
        tools: Callable[[Provider], list[Json]],
    ) -> None:
        self._thread, self._policy, self._reporter, self._interrupt = thread, policy, reporter, interrupt
        self._new_briefing, self._tools = new_briefing, tools
        self._briefed = policy.settings
        self.conversation = self._converse(client, policy.settings, new_briefing())
        policy.listeners.append(self._follow_policy)

    @property
    def provider(self) -> Provider:
        return self.conversation.client.provider

    @property
    def usage(self) -> e.UsageUpdated:
        return self.conversation.status()

    @property
    def skills(self) -> list[Skill]:
        return self.conversation.briefing.skills

    def names(self) -> list[str]:
        """The models that the server offers. Empty if it does not say."""
        return list_models(self.provider)

    def require_price(self) -> None:
        client = self.conversation.client
        if not client.prices:
            raise PolicyError(
                f"A limit on cost needs the price of {self.provider.model}, which is not known. Limit the "
                "tokens, or set price = { input = DOLLARS, output = DOLLARS } in its provider's table."
            )

    def switch(self, name: str, effort: str | None = None) -> None:
        settings = resume.reload(self._policy.settings, model=name, model_reasoning_effort=effort)
        old = self.conversation
        provider = resolve(settings)
        if provider.model != self.provider.model:
            check_model(provider)
        if old.is_sealed_against(provider):
            with self.between_turns():
                old.compact(portable=True)
        client = Client(provider, settings, cache_key=self._thread.id)
        self.conversation = self._converse(client, settings, old.briefing)
        old.client.close()
        self._policy.replace_settings(settings._replace(cwd=self._policy.settings.cwd))

    def reload(self) -> None:
        """After a rewind, to a history that may be another model's."""
        old = self.conversation
        self.conversation = self._converse(old.client, self._policy.settings, old.briefing)
        self._reporter.emit(self.usage)

    def compact(self) -> None:
        with self.between_turns():
            self.conversation.compact()

    def refresh_tools(self) -> None:
        with self.between_turns():
            self.conversation.refresh_tools()

    def tell(self, text: str) -> None:
        """A note that the model reads with the next message."""
        with self.between_turns():
            self.add_note(text)

    def add_note(self, text: str) -> None:
        """As `tell`, from inside `working`."""
        self.conversation.brief()
        self._thread.append("note", note(self._reporter.redact(text)))

    def close(self) -> None:
        self.conversation.client.close()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Work that can be interrupted. Each expected failure leaves as Stopped, with the thread saved."""
        client = self.conversation.client
        self._interrupt.clear()
        client.reset()
        try:
            with self._interrupt.stopping(client.abort):
                try:
                    yield
                finally:
                    self._thread.close_open_calls()
                    self._thread.save()
        except Aborted:
            raise self._interrupt.reason or Stopped("interrupted", "The turn was interrupted.") from None
        except SandboxError as error:
            raise Stopped("sandbox", str(error)) from None
        except (ModelError, StorageError, ImageError, PolicyError, ToolError) as error:
            raise Stopped("error", str(error)) from None

    @contextmanager
    def between_turns(self) -> Iterator[None]:
        """As `working`, but there is no turn to fail, so a failure becomes a notice."""
        try:
            with self.working():
                yield
        except Stopped as stop:
            self._reporter.emit(e.Notice(str(stop)))

    def _converse(self, client: Client, settings: Settings, briefing: Briefing) -> Conversation:
        self._reporter.redact.learn(client.provider.secrets)
        return Conversation(
            self._thread,
            settings,
            client,
            briefing,
            tools=lambda: self._tools(client.provider),
            emit=self._reporter.emit,
        )

    def _follow_policy(self) -> None:
        now = self._policy.settings
        if (now.cwd, now.plan) != (self._briefed.cwd, self._briefed.plan):
            self._briefed = now
            self.conversation.briefing = self._new_briefing()
        self.conversation.briefing.approval_policy = self._policy.approval_policy
