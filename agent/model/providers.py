"""Chooses the provider and the model, and gives each key only to the server that it is for."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from agent.config import Settings
from agent.model import catalog, credentials, servers
from agent.model.dialects import DIALECTS, for_model, for_wire
from agent.model.errors import ModelError, NoModel
from agent.model.provider import OPENAI_URL, Price, Provider, origin
from agent.model.wires import messages
from policies import PolicyError

Table = Mapping[str, Any]


def _hosted(name: str, url: str) -> Table:
    return {"name": name, "base_url": url, "dialect": name.lower(), "env_key": f"{name.upper()}_API_KEY"}


# In the order in which local servers are looked for.
BUILT_IN: dict[str, Table] = {
    "openai": {"name": "OpenAI", "base_url": OPENAI_URL},
    "azure": {"name": "Azure OpenAI", "dialect": "azure", "env_key": "AZURE_OPENAI_API_KEY"},
    "anthropic": _hosted("Anthropic", "https://api.anthropic.com/v1"),
    "gemini": _hosted("Gemini", "https://generativelanguage.googleapis.com/v1beta/openai"),
    "openrouter": _hosted("OpenRouter", "https://openrouter.ai/api/v1"),
    "ollama": {"name": "Ollama", "dialect": "ollama", "base_url": "http://127.0.0.1:11434/v1"},
    "lmstudio": {"name": "LM Studio", "dialect": "lmstudio", "base_url": "http://127.0.0.1:1234/v1"},
    "llamacpp": {"name": "llama.cpp", "dialect": "llamacpp", "base_url": "http://127.0.0.1:8080/v1"},
    "vllm": {"name": "vLLM", "dialect": "vllm", "base_url": "http://127.0.0.1:8000/v1"},
}
# The providers that a key alone sets up, after OpenAI, each with how its models are named.
_MODEL_NAMES = {"anthropic": "claude-", "gemini": "gemini-", "openrouter": "[^/.]+/[^/]+$"}
_HOSTS = {
    r"(.*\.)?api\.openai\.com": "openai",
    r".*\.(openai|cognitiveservices|services\.ai)\.azure\.com": "azure",
    r"api\.anthropic\.com": "anthropic",
    r"(.*-)?aiplatform\.(.*\.)?googleapis\.com": "vertex",
    r"generativelanguage\.googleapis\.com": "gemini",
    r"openrouter\.ai": "openrouter",
    r"api\.deepseek\.com": "deepseek",
    r"api\.mistral\.ai": "mistral",
}
# Under other paths these hosts speak OpenAI's APIs.
_BEDROCK = r"bedrock-(mantle\.[^/]*\.api\.aws|runtime\.[^/]*\.amazonaws\.com)/anthropic(/v1)?"
# A base URL that ends in a wire's route chooses that wire.
_ROUTES = {"/responses": "responses", "/chat/completions": "chat", "/messages": "messages"}
_LOG_IN = "Run `agent login` again."
_HOW = """Get one in any of these ways:
  export OPENAI_API_KEY=...    or ANTHROPIC_API_KEY, GEMINI_API_KEY or OPENROUTER_API_KEY
  agent login                  sign in with ChatGPT, or save a key
  ollama pull gpt-oss:20b      run a model here, in Ollama, LM Studio, llama.cpp or vLLM
  agent --base-url URL         use any other endpoint
`agent sandbox -- COMMAND` and `agent doctor` need no model."""


def resolve(settings: Settings) -> Provider:
    provider = _choose(settings)
    if not provider.model:
        model = _plans_model(provider.sign_in) if provider.sign_in else catalog.default_model(provider)
        if not model:
            what = "deployment" if provider.dialect.name == "azure" else "model"
            raise NoModel(f"{provider.name} needs the {what}'s name: pass it as --model.")
        provider = provider._replace(model=model)
    dialect = for_model(provider.dialect, provider.model)
    real, wanted = provider.context_limit, settings.model_context_window
    window = min(real, wanted) if real and wanted else real or wanted
    if not window and not provider.dialect.freeform_patch:
        window = catalog.look_up(provider).window
    return provider._replace(
        dialect=for_wire(dialect, provider.wire), context_window=window or dialect.context_window
    )


def _plans_model(home: str) -> str:
    from agent.model import signin

    try:
        return signin.default_model(home)
    except ModelError as error:
        raise NoModel(f"Name a model with --model, as your ChatGPT plan's are not known: {error}") from None


def _choose(settings: Settings) -> Provider:
    name = settings.model_provider
    if settings.oss and not settings.base_url and not (name and _is_local(_table(name, settings))):
        return _find_local(settings, "--oss found no local server with a model.")
    if settings.base_url:
        # A provider's key and headers are for its own server, which this may not be.
        for known in [name] if name else ["openai", *_MODEL_NAMES]:
            table = _table(known, settings)
            if origin(table.get("base_url", settings.base_url)) == origin(settings.base_url):
                return _connect(known, {**table, "base_url": settings.base_url}, settings, "base_url")
        return _connect("custom", {"base_url": settings.base_url}, settings, "base_url")
    keyed = [maker for maker in _MODEL_NAMES if _variable(BUILT_IN[maker]["env_key"])]
    if found := name or _by_keys(settings, keyed):
        return _connect(found, _table(found, settings), settings, "model_provider" if name else "")
    unserved = f"No server was found for {settings.model!r}. Choose another model with --model, or a server."
    try:
        return _find_local(settings, unserved if keyed else "No model is set up.")
    except NoModel:
        # It may be a local model whose server is down. Only a provider that lists it gets the thread.
        for maker in keyed:
            provider = _connect(maker, _table(maker, settings), settings, "")
            if provider.model in servers.list_models(provider):
                return provider
        raise


def _by_keys(settings: Settings, keyed: list[str]) -> str | None:
    """The provider that the environment, the saved sign-in and the model's name point to."""
    if _variable("OPENAI_BASE_URL") or "openai" in settings.model_providers:  # it may serve any name
        return "openai"
    if maker := next((m for m in keyed if re.match(_MODEL_NAMES[m], settings.model or "")), None):
        return maker
    if _variable("OPENAI_API_KEY"):
        return "openai"
    if _variable("AZURE_OPENAI_API_KEY") and _variable("AZURE_OPENAI_ENDPOINT"):
        return "azure"
    if credentials.load(settings.home).method:
        return "openai"
    if "anthropic" in keyed and _variable("ANTHROPIC_BASE_URL"):
        return "anthropic"
    return keyed[0] if keyed and not settings.model else None


def _table(name: str, settings: Settings) -> Table:
    if name not in BUILT_IN and name not in settings.model_providers:
        known = ", ".join(sorted({*BUILT_IN, *settings.model_providers}))
        raise PolicyError(f"model_provider {name!r} has no [model_providers] table. Choose from: {known}.")
    table = dict(BUILT_IN.get(name, {}))
    # The makers' own conventions for saying where their key goes.
    if name == "openai" and (url := _variable("OPENAI_BASE_URL")):
        table |= {"base_url": url, "name": ""}
    if name == "anthropic" and (url := _variable("ANTHROPIC_BASE_URL")):
        table["base_url"] = url
    if name == "azure" and (url := _variable("AZURE_OPENAI_ENDPOINT")):
        table["base_url"] = url if "/openai" in urlsplit(url).path else url.rstrip("/") + "/openai/v1"
    return {**table, **settings.model_providers.get(name, {})}


def _is_local(table: Table) -> bool:
    return table.get("dialect") in servers.KINDS or str(table.get("base_url")).startswith("http://")


def _find_local(settings: Settings, failure: str) -> Provider:
    urls = [_table(name, settings)["base_url"] for name in BUILT_IN if name in servers.KINDS]
    if (ports := os.environ.get("AGENT_LOCAL_PORTS")) is not None:
        urls = [f"http://127.0.0.1:{port}/v1" for port in ports.replace(",", " ").split()]
    for url in urls:
        candidate = _build("local", {"base_url": url}, settings)
        # Anything may listen on these ports. Only a server that names itself is sent the user's code.
        try:
            found = servers.examine(candidate, guess=True, only_known=True)
        except NoModel as error:
            failure += f"\n{error}"
            continue
        if found.dialect.name in servers.KINDS:
            name = found.dialect.name
            return found._replace(id=name, name=BUILT_IN[name]["name"], why=f"running at {url}")
    raise NoModel(f"{failure}\n{_HOW}")


def _connect(name: str, table: Table, settings: Settings, setting: str) -> Provider:
    provider = _authorise(_build(name, table, settings), table, settings)
    if setting:
        provider = provider._replace(why=", ".join(filter(None, [f"set by {setting}", provider.why])))
    if provider.dialect.freeform_patch or (provider.model and table.get("dialect") in ("generic", "local")):
        return provider
    provider = servers.examine(provider, guess="dialect" not in table and provider.dialect.name == "generic")
    kind = BUILT_IN.get(provider.dialect.name, {})
    return provider._replace(name=table.get("name") or kind.get("name") or provider.name)


def _build(name: str, table: Table, settings: Settings) -> Provider:
    base_url, query = _split(name, table.get("base_url", ""))
    query += [(key, str(value)) for key, value in table.get("query_params", {}).items()]
    route = next((route for route in _ROUTES if base_url.endswith(route)), "")
    parts = urlsplit(base_url := base_url.removesuffix(route))
    dialect = table.get("dialect") or _dialect_at(parts.hostname or "", parts.path)
    if dialect not in DIALECTS:
        raise PolicyError(f"model_providers.{name}.dialect must be one of: {', '.join(DIALECTS)}.")
    wire = table.get("wire_api") or _ROUTES.get(route) or DIALECTS[dialect].wire
    own = {"user-agent": "agent"}
    if wire == "messages" and dialect != "vertex":
        own["anthropic-version"] = messages.VERSION
        if not route and not base_url.endswith("/v1"):  # its makers give their base URLs without
            base_url += "/v1"
    given = {key: _variable(value) for key, value in table.get("env_http_headers", {}).items()}
    headers = {**table.get("http_headers", {}), **{key: value for key, value in given.items() if value}}
    provider = Provider(
        name, table.get("name") or parts.netloc, base_url, settings.model or "", DIALECTS[dialect], wire
    )
    # Any of these may be a key. Short ones are not, and would blot out ordinary words.
    words = [*(word for value in headers.values() for word in value.split()), *(value for _, value in query)]
    return provider._replace(
        headers=tuple(_header(*field) for field in (own | _lower(headers)).items()),
        query=tuple(query),
        extra_body=table.get("extra_body", {}),
        home=settings.home,
        prices=_prices(table.get("price")),
        edit_tool=table.get("edit_tool", ""),
        secrets=tuple(word for word in words if len(word) >= credentials.MIN_SECRET),
        request_retries=table.get("request_max_retries", provider.request_retries),
        stream_retries=table.get("stream_max_retries", provider.stream_retries),
        idle_timeout=table.get("stream_idle_timeout_ms", provider.idle_timeout * 1000) / 1000,
    )


def _dialect_at(host: str, path: str) -> str:
    if re.fullmatch(_BEDROCK, host + path):
        return "bedrock"
    return next((kind for pattern, kind in _HOSTS.items() if re.fullmatch(pattern, host)), "generic")


def _prices(given: Table | None) -> tuple[Price, ...]:
    if not given:
        return ()
    return (Price(**{"cached_input": given["input"], "cache_write": given["input"], **given}),)


def _split(name: str, url: str) -> tuple[str, list[tuple[str, str]]]:
    """The URL without its query, and the query. Errors do not quote it, since it may hold a key."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise PolicyError(f"Provider {name!r} needs a base_url such as https://models.example.com/v1.")
    if "@" in parts.netloc:
        raise PolicyError("A base_url cannot hold a password: use env_key or env_http_headers.")
    path = parts.path.rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{path}", parse_qsl(parts.query)


def _authorise(provider: Provider, table: Table, settings: Settings) -> Provider:
    home = settings.home
    if "token_command" in table:
        from agent.model.token_command import TokenCommand

        # Another thread of this project may have worked at its top.
        permissions = settings.permissions._replace(
            writable=(*settings.permissions.writable, settings.project)
        )
        token = TokenCommand(table["token_command"], permissions)
        return provider._replace(
            token=token, why="token from token_command", key_fix="Check its token_command."
        )
    variable = table.get("env_key") or ("OPENAI_API_KEY" if provider.id == "openai" else "")
    if variable and (key := _variable(variable)):
        return _with_key(provider, key, f"key in {variable}", f"Check the key in {variable}.")
    if any(name in ("authorization", "api-key", "x-api-key") for name, _ in provider.headers):
        return provider._replace(key_fix="Check the key in its headers.")
    if table.get("env_key"):
        raise NoModel(f"{provider.name} needs a key: set the environment variable {variable}.")
    if origin(provider.base_url) != origin(OPENAI_URL):
        return provider  # what `agent login` saved is for OpenAI alone
    saved = credentials.load(home)
    if saved.method == "key":
        return _with_key(provider, saved.api_key, "key saved by `agent login`", _LOG_IN)
    if saved.method == "chatgpt":
        why, secrets = f"signed in with ChatGPT as {saved.email}", (saved.access_token, *provider.secrets)
        provider = provider._replace(dialect=DIALECTS["chatgpt"], wire="responses", why=why, secrets=secrets)
        return provider._replace(
            sign_in=home, key_fix=_LOG_IN, token=lambda refused: _signed_in_token(home, refused)
        )
    raise NoModel(f"OpenAI needs a key or a sign-in.\n{_HOW}")


def _signed_in_token(home: str, refused: str) -> str:
    from agent.model import signin

    return signin.access_token(home, refused=refused)


def _with_key(provider: Provider, key: str, why: str, fix: str) -> Provider:
    headers = tuple(
        dict([*provider.headers, *(_header(*field) for field in provider.key_headers(key))]).items()
    )
    secrets = (key, *provider.secrets) if len(key) >= credentials.MIN_SECRET else provider.secrets
    return provider._replace(headers=headers, secrets=secrets, why=why, key_fix=fix)


def _header(name: str, value: str) -> tuple[str, str]:
    if not name.replace("-", "").replace("_", "").isalnum() or not credentials.fits_header(name + value):
        raise PolicyError(
            f"The {name!r} header, or the key in it, holds a line break or another odd character."
        )
    return name, value.strip()


def _lower(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
