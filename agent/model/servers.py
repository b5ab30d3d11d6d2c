"""Asks a server what it is, which models it has, and how much context they really get."""

import re
from collections.abc import Callable
from typing import Any

from agent.items import Json
from agent.model import catalog
from agent.model.dialects import DIALECTS
from agent.model.errors import ModelError, NoModel, Transient, redact
from agent.model.payload import at, count, encode, objects
from agent.model.provider import Provider
from agent.model.transport import Transport
from policies.errors import suggest

PROBE_TIMEOUT = 5.0  # seconds
MAX_LISTED = 12  # models named in a message
_NO_CHAT = re.compile("(?i)embed|whisper|dall-e|moderation|-(tts|image|audio|realtime|transcribe)|^tts-")
_OWNERS = {"llamacpp": "llamacpp", "vllm": "vllm", "organization_owner": "lmstudio"}


class _Server:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.transport = Transport(provider.base_url)
        self.failure: ModelError | None = None  # of the last question

    def ask(self, route: str, body: Any = None, timeout: float = PROBE_TIMEOUT, **query: str) -> Any:
        """The answer, or None."""
        provider, self.failure = self.provider, None
        try:
            sent = None if body is None else encode(body)
            headers = [
                *provider.headers,
                *(provider.key_headers(provider.token("")) if provider.token else ()),
            ]
            return self.transport.send(provider.url(route, **query), headers, sent).json(timeout)
        except ModelError as error:
            self.failure = error
            return None

    def models(self) -> list[Json]:
        if not self.provider.dialect.lists_models:
            return []
        paged = self.provider.dialect.name == "anthropic"
        rows = objects(self.ask("models", limit="1000") if paged else self.ask("models"), "data")
        prefix = "models/" if self.provider.dialect.name == "gemini" else ""
        return [row | {"id": str(row["id"]).removeprefix(prefix)} for row in rows if row.get("id")]

    def refusal(self, problem: str) -> NoModel:
        cause = f": {redact(str(self.failure), self.provider.secrets)}" if self.failure else "."
        return NoModel(f"The server at {self.provider.base_url} {problem}{cause}")


def examine(provider: Provider, *, guess: bool, only_known: bool = False) -> Provider:
    """Fills in the model and the context window, and with `guess` the dialect."""
    server = _Server(provider)
    try:
        listed = server.models()
        failure = server.failure
        if guess and isinstance(failure, Transient):
            # It may yet prove to be a server that loses developer messages.
            provider = provider._replace(dialect=provider.dialect._replace(developer_role="user"))
        elif guess:
            provider = provider._replace(dialect=DIALECTS[_identify(server, listed)])
        server.failure = failure
        if provider.dialect.name in KINDS:
            return KINDS[provider.dialect.name](server, provider, listed)
        return provider if only_known else _listed(server, provider, listed)
    finally:
        server.transport.close()


def list_models(provider: Provider) -> list[str]:
    """The names that the server offers. Empty if it does not say."""
    if provider.sign_in:
        from agent.model import signin

        try:
            return signin.plan_models(provider.sign_in)
        except ModelError:  # the list is optional
            return []
    server = _Server(provider)
    try:
        return [row["id"] for row in server.models() if not _NO_CHAT.search(row["id"])]
    finally:
        server.transport.close()


def check_model(provider: Provider) -> None:
    """Raises NoModel if the server lists its models, and this is not one."""
    names = list_models(provider)
    if names and not any(_is_called(name, provider) for name in names):
        hint = suggest(provider.model, names) if len(names) <= MAX_LISTED else "/model lists them."
        raise NoModel(f"{provider.name} has no model {provider.model!r}. {hint}")


def _is_called(listed: str, provider: Provider) -> bool:
    """A name may leave out a date or Ollama's tag, or add one of OpenRouter's variants."""
    variant = provider.dialect.name == "openrouter" and provider.model.partition(":")[0] == listed
    return variant or provider.model in (listed, re.sub("(-[0-9]{8}|:latest)$", "", listed))


def _identify(server: _Server, listed: list[Json]) -> str:
    if listed and (kind := _OWNERS.get(str(listed[0].get("owned_by")))):
        return kind
    return "ollama" if at(server.ask("/api/tags"), "models") is not None else "generic"


def _count(*values: Any) -> int:
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _listed(server: _Server, provider: Provider, listed: list[Json]) -> Provider:
    provider = provider._replace(model=provider.model or _choose(server, provider, listed))
    row = next((row for row in listed if _is_called(row["id"], provider)), {})
    window = _count(
        *map(row.get, ("max_model_len", "context_length", "max_input_tokens", "max_context_length"))
    )
    dialect, inputs = provider.dialect, at(row, "architecture", "input_modalities")
    if at(row, "capabilities", "thinking", "types", "adaptive", "supported"):
        dialect = dialect._replace(adaptive_thinking=True)
    if isinstance(inputs, list) and "image" not in inputs:
        dialect = dialect._replace(images=False)
    return provider._replace(dialect=dialect, context_limit=window, max_output=count(row, "max_tokens"))


def _choose(server: _Server, provider: Provider, listed: list[Json]) -> str:
    names: list[str] = [row["id"] for row in listed if not _NO_CHAT.search(row["id"])]
    if len(names) == 1 or (names and provider.dialect.small):
        return names[0]
    # A gateway in front of OpenAI gets its default.
    dialect = DIALECTS["openai"] if provider.id == "openai" else provider.dialect
    if model := catalog.newest(dialect.default_model, names) or catalog.default_model(
        provider._replace(dialect=dialect)
    ):
        return model
    if not names:
        down = isinstance(server.failure, Transient)
        raise server.refusal("does not answer" if down else "lists no model; name one with --model")
    more = ", …" if len(names) > MAX_LISTED else ""  # they differ in price
    raise server.refusal(f"has several models; choose with --model: {', '.join(names[:MAX_LISTED])}{more}")


def _llamacpp(server: _Server, provider: Provider, listed: list[Json]) -> Provider:
    provider, props = _listed(server, provider, listed), server.ask("/props")
    if at(props, "chat_template_caps", "supports_tools") is False:
        raise server.refusal(
            "has a chat template without tools, so the model would never see them; "
            "use a model made for tools, or start it with --jinja --chat-template-file FILE"
        )
    dialect = provider.dialect._replace(images=at(props, "modalities", "vision") is not False)
    window = _count(at(props, "default_generation_settings", "n_ctx"))
    return provider._replace(dialect=dialect, context_limit=window)


def _lmstudio(server: _Server, provider: Provider, listed: list[Json]) -> Provider:
    loaded = [row for row in objects(server.ask("/api/v0/models"), "data") if row.get("state") == "loaded"]
    provider = _listed(server, provider, loaded or listed)
    row = next((row for row in loaded if row.get("id") == provider.model), {})
    dialect = provider.dialect._replace(images=row.get("type") != "llm")
    return provider._replace(dialect=dialect, context_limit=_count(row.get("loaded_context_length")))


def _ollama(server: _Server, provider: Provider, listed: list[Json]) -> Provider:
    if server.failure:
        raise server.refusal("does not answer; start it with `ollama serve`")
    for model in [provider.model] if provider.model else [row.get("id") for row in listed]:
        able = at(server.ask("/api/show", {"model": model}), "capabilities") or ()
        if "tools" in able:
            break
    else:
        which = f"model {provider.model!r}" if provider.model else "model"
        raise server.refusal(f"has no {which} that can call tools; get one with `ollama pull`")
    # The window depends on the machine and on Ollama's settings, and is told only once the model is loaded.
    server.ask("/api/generate", {"model": model}, provider.idle_timeout)
    if server.failure:
        raise server.refusal(f"cannot load {model!r}")
    names = (str(model).lower(), f"{model}:latest".lower())
    running = [
        row for row in objects(server.ask("/api/ps"), "models") if str(row.get("name")).lower() in names
    ]
    window = _count(*(row.get("context_length") for row in running))
    dialect = provider.dialect._replace(thinks="thinking" in able, images="vision" in able)
    return provider._replace(model=str(model), dialect=dialect, context_limit=window)


KINDS: dict[str, Callable[[_Server, Provider, list[Json]], Provider]] = {
    "ollama": _ollama,
    "lmstudio": _lmstudio,
    "llamacpp": _llamacpp,
    "vllm": _listed,
}
