"""One endpoint and model, with all that a request to it needs."""

import re
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from agent.model.dialects import DIALECTS, Dialect

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_MODEL = "gpt-5.5"


class Provider(NamedTuple):
    id: str
    name: str
    base_url: str  # fit to show: it has no password or query
    model: str = ""
    dialect: Dialect = DIALECTS["generic"]
    context_window: int = 0
    context_limit: int = 0  # the server's own figure, if it gave one
    why: str = ""  # how it came to be chosen
    secrets: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    query: tuple[tuple[str, str], ...] = ()
    sign_in: str = ""  # the home whose saved ChatGPT sign-in authorises requests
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

    def url(self, route: str) -> str:
        """`responses` is under the base URL, and `/props` is beside its `/v1`."""
        base = self.base_url.removesuffix("/v1") if route[0] == "/" else self.base_url + "/"
        return base + route + (f"?{urlencode(self.query)}" if self.query else "")


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
