"""One endpoint and model, with all that a request to it needs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from agent.model.dialects import DIALECTS, Dialect

OPENAI_URL = "https://api.openai.com/v1"


class Price(NamedTuple):
    """US dollars for a million tokens, in a request of more than `above` input tokens."""

    input: float
    output: float
    cached_input: float
    cache_write: float
    above: int = 0


class Provider(NamedTuple):
    id: str
    name: str
    base_url: str  # fit to show: it has no password or query
    model: str = ""
    dialect: Dialect = DIALECTS["generic"]
    wire: str = "responses"
    context_window: int = 0
    context_limit: int = 0  # the server's own figure, if it gave one
    max_output: int = 0  # the same, for one response
    why: str = ""  # how it came to be chosen
    # What the user should do if the server refuses the key.
    key_fix: str = "To give it a key, set `env_key` under [model_providers.ID] in config.toml."
    secrets: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    query: tuple[tuple[str, str], ...] = ()
    extra_body: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    # Gives a token that expires. It takes the one that the server has just refused, or "".
    token: Callable[[str], str] | None = None
    sign_in: str = ""  # the home whose saved ChatGPT sign-in gives the tokens
    home: str = ""  # ours, where the catalogue's answers are kept
    prices: tuple[Price, ...] = ()  # if the user gave them
    request_retries: int = 4
    stream_retries: int = 5
    idle_timeout: float = 300.0
    edit_tool: str = ""  # "patch" or "replace", if the user chose

    def __repr__(self) -> str:
        return f"Provider({self.id!r}, {self.base_url!r}, {self.model!r})"  # keeps keys out of tracebacks

    @property
    def edit_tools(self) -> bool:
        """Whether the model gets `edit_file` and `write_file`. Only GPT-5 and later are good at patches."""
        if self.edit_tool:
            return self.edit_tool == "replace"
        return not self.dialect.freeform_patch and not re.search(r"gpt-[5-9]", self.model)

    @property
    def cache_marks(self) -> bool:
        """Whether the model caches only what a request marks."""
        if self.wire == "messages":
            return not self.dialect.small
        return self.dialect.name == "openrouter" and self.model.startswith("anthropic/")

    def url(self, route: str, **query: str) -> str:
        """`responses` is under the base URL, and `/props` is beside its `/v1`."""
        base = self.base_url.removesuffix("/v1") if route[0] == "/" else self.base_url + "/"
        pairs = (*self.query, *query.items())
        return base + route + (f"?{urlencode(pairs)}" if pairs else "")

    def key_headers(self, key: str) -> list[tuple[str, str]]:
        bearer, kind = ("authorization", f"Bearer {key}"), self.dialect.name
        if (
            kind == "azure"
            and self.wire != "messages"
            and not self.base_url.endswith("/v1")
            and not self.token
        ):
            return [("api-key", key)]
        if self.wire != "messages" or kind == "vertex":
            return [bearer]
        # Servers that copy Messages take one or the other.
        return [("x-api-key", key)] if kind in ("anthropic", "bedrock") else [("x-api-key", key), bearer]


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
