"""Asks a server what it is, which models it has, and how much context they really get."""

from collections.abc import Callable
from typing import Any

from agent.model.dialects import DIALECTS
from agent.model.errors import ModelError, NoModel, Transient, redact
from agent.model.provider import DEFAULT_MODEL, Provider
from agent.model.request import encode
from agent.model.stream import at
from agent.model.transport import Transport

PROBE_TIMEOUT = 5.0  # seconds
MAX_LISTED = 12  # models named in a message
_OWNERS = {"llamacpp": "llamacpp", "vllm": "vllm", "organization_owner": "lmstudio"}


class _Server:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.transport = Transport(provider.base_url)
        self.failure: ModelError | None = None  # of the last question

    def ask(self, route: str, body: Any = None, timeout: float = PROBE_TIMEOUT) -> Any:
        """The answer, or None."""
        url, self.failure = self.provider.url(route), None
        try:
            sent = None if body is None else encode(body)
            return self.transport.send(url, self.provider.headers, sent).json(timeout)
        except ModelError as error:
            self.failure = error
            return None

    def refusal(self, problem: str) -> NoModel:
        cause = f": {redact(str(self.failure), self.provider.secrets)}" if self.failure else "."
        return NoModel(f"The server at {self.provider.base_url} {problem}{cause}")


def examine(provider: Provider, *, guess: bool, only_known: bool = False) -> Provider:
    """Fills in the model and the context window, and with `guess` the dialect."""
    server = _Server(provider)
    try:
        listed = _rows(server.ask("models"), "data")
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


def _identify(server: _Server, listed: list[dict[str, Any]]) -> str:
    if listed and (kind := _OWNERS.get(str(listed[0].get("owned_by")))):
        return kind
    return "ollama" if at(server.ask("/api/tags"), "models") is not None else "generic"


def _rows(reply: Any, key: str) -> list[dict[str, Any]]:
    rows = at(reply, key)
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _count(*values: Any) -> int:
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _listed(server: _Server, provider: Provider, listed: list[dict[str, Any]]) -> Provider:
    rows = {str(row["id"]): row for row in listed if row.get("id")}
    names = [name for name in rows if "embed" not in name.lower()]
    if not provider.model and provider.id == "openai" and len(names) != 1 and not provider.dialect.small:
        return provider._replace(model=DEFAULT_MODEL)  # a gateway in front of OpenAI
    if not provider.model and not names:
        down = isinstance(server.failure, Transient)
        raise server.refusal("does not answer" if down else "lists no model; name one with --model")
    if not provider.model and len(names) > 1 and not provider.dialect.small:  # they differ in price
        more = ", …" if len(names) > MAX_LISTED else ""
        raise server.refusal(
            f"has several models; choose with --model: {', '.join(names[:MAX_LISTED])}{more}"
        )
    model = provider.model or names[0]
    row = rows.get(model, {})
    window = _count(row.get("max_model_len"), row.get("context_length"))
    return provider._replace(model=model, context_limit=window)


def _llamacpp(server: _Server, provider: Provider, listed: list[dict[str, Any]]) -> Provider:
    provider, props = _listed(server, provider, listed), server.ask("/props")
    if at(props, "chat_template_caps", "supports_tools") is False:
        raise server.refusal(
            "has a chat template without tools, so the model would never see them; "
            "use a model made for tools, or start it with --jinja --chat-template-file FILE"
        )
    dialect = provider.dialect._replace(images=at(props, "modalities", "vision") is not False)
    window = _count(at(props, "default_generation_settings", "n_ctx"))
    return provider._replace(dialect=dialect, context_limit=window)


def _lmstudio(server: _Server, provider: Provider, listed: list[dict[str, Any]]) -> Provider:
    loaded = [row for row in _rows(server.ask("/api/v0/models"), "data") if row.get("state") == "loaded"]
    provider = _listed(server, provider, loaded or listed)
    row = next((row for row in loaded if row.get("id") == provider.model), {})
    dialect = provider.dialect._replace(images=row.get("type") != "llm")
    return provider._replace(dialect=dialect, context_limit=_count(row.get("loaded_context_length")))


def _ollama(server: _Server, provider: Provider, listed: list[dict[str, Any]]) -> Provider:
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
    running = [row for row in _rows(server.ask("/api/ps"), "models") if str(row.get("name")).lower() in names]
    window = _count(*(row.get("context_length") for row in running))
    dialect = provider.dialect._replace(thinks="thinking" in able, images="vision" in able)
    return provider._replace(model=str(model), dialect=dialect, context_limit=window)


KINDS: dict[str, Callable[[_Server, Provider, list[dict[str, Any]]], Provider]] = {
    "ollama": _ollama,
    "lmstudio": _lmstudio,
    "llamacpp": _llamacpp,
    "vllm": _listed,
}
