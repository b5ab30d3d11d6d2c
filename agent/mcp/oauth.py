"""Sign-in to a remote server. The SDK speaks OAuth; this keeps its tokens, which commands cannot read."""

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial

import httpx2
from mcp.client.oauth import OAuthApp, OAuthError, StoredTokens, StoreKey, UserAuth, authorize_in_browser

from agent.config import store
from agent.model.transport import is_loopback
from policies import PolicyError
from sandbox.redaction import Redactor


class TokenFile:
    """The SDK's `OAuthStore`, for one server's URL. Each entry is a value and when it expires."""

    def __init__(self, home: str, url: str, redact: Redactor) -> None:
        self._path = os.path.join(home, "mcp-auth.json")
        self._url, self._redact = url, redact

    def is_empty(self) -> bool:
        return not self._read().get(self._url)

    async def get(self, key: StoreKey, /) -> str | None:
        value = self._read().get(self._url, {}).get(str(key), (None,))[0]
        self._learn(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._learn(key, value)
        with store.locked(self._path):
            servers = self._read()
            entries = servers.setdefault(self._url, {})
            if entries.pop(str(key), (None,))[0] != expected:
                return False
            if value is not None:
                entries[str(key)] = value, None if ttl is None else time.time() + ttl
            store.write_json(self._path, {"servers": servers})
        return True

    def forget(self) -> None:
        with store.locked(self._path):
            others = {url: entries for url, entries in self._read().items() if url != self._url}
            store.write_json(self._path, {"servers": others})

    def _read(self) -> dict[str, dict[str, tuple[str, float | None]]]:
        try:
            return {
                url: {k: (value, end) for k, (value, end) in entries.items() if not end or end > time.time()}
                for url, entries in store.read_json(self._path).get("servers", {}).items()
            }
        except (AttributeError, TypeError, ValueError):
            raise store.damaged(self._path) from None

    def _learn(self, key: StoreKey, value: str | None) -> None:
        if key.kind == "tokens" and value and (tokens := StoredTokens.model_validate_json(value).tokens):
            self._redact.learn([tokens.access_token, tokens.refresh_token or ""])


def saved(home: str, url: str, redact: Redactor) -> UserAuth | None:
    """Sends and refreshes the saved token, if there is one. It never opens a browser."""
    tokens = TokenFile(home, url, redact)
    return None if tokens.is_empty() else _auth(tokens, url)


def sign_in(home: str, url: str, show: Callable[[str], None]) -> None:
    """`show` gets the address that the user must open, and must not block."""

    async def open_url(address: str) -> None:
        show(address)

    auth = _auth(TokenFile(home, url, Redactor()), url)
    try:
        asyncio.run(authorize_in_browser(auth, open_url=open_url))
    except OAuthError as error:
        raise PolicyError(f"The sign-in failed: {error}") from None


def sign_out(home: str, url: str) -> bool:
    """Asks the server to revoke the tokens, and deletes them. Returns whether there were any."""
    if (tokens := TokenFile(home, url, Redactor())).is_empty():
        return False
    try:
        asyncio.run(_auth(tokens, url).delete_tokens())
    except OAuthError as error:
        raise PolicyError(f"The sign-out failed: {error}") from None
    tokens.forget()
    return True


def _auth(tokens: TokenFile, url: str) -> UserAuth:
    client = partial(httpx2.AsyncClient, trust_env=not is_loopback(httpx2.URL(url).host), timeout=30)
    return OAuthApp("agent", store=tokens, http_client_factory=client).auth(url, user_id="local")
