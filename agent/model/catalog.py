"""Model names, windows and prices from the `genai-prices` catalogue, which is installed with us.

Loading it would double our memory and our start, so a child process asks it and the answers are kept.
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from agent.config import store
from agent.events import Usage
from agent.model.provider import Price, Provider
from agent.model.transport import is_loopback
from policies import PolicyError
from sandbox.common.log import log

VERSION = 1
_QUERY = os.path.join(os.path.dirname(__file__), "catalog_query.py")


class Entry(NamedTuple):
    window: int = 0
    prices: tuple[Price, ...] = ()  # by rising `above`
    names: tuple[str, ...] = ()  # of the provider's models, when no model was named


def look_up(provider: Provider) -> Entry:
    """Empty for a model that is unknown, local, or paid for by a plan."""
    dialect = provider.dialect
    local = dialect.small or (not dialect.catalog and is_loopback(urlsplit(provider.base_url).hostname or ""))
    if local or provider.sign_in or not provider.home:
        return Entry()
    try:
        found = _answer(
            provider.home, [dialect.catalog, "" if dialect.catalog else provider.base_url, provider.model]
        )
        return Entry(found["window"], tuple(Price(*row) for row in found["prices"]), tuple(found["names"]))
    except (OSError, ValueError, LookupError, TypeError) as error:
        log("model: the catalogue gave no answer", error=error)  # a turn works without it
        return Entry()


def cost(prices: Sequence[Price], usage: Usage, cache_writes: int) -> float:
    price = next((price for price in reversed(prices) if usage.input_tokens > price.above), None)
    if price is None:
        return 0.0
    fresh = max(0, usage.input_tokens - usage.cached_input_tokens - cache_writes)
    cached = usage.cached_input_tokens * price.cached_input + cache_writes * price.cache_write
    return (fresh * price.input + cached + usage.output_tokens * price.output) / 1e6


def default_model(provider: Provider) -> str:
    pattern = provider.dialect.default_model
    return pattern and newest(pattern, look_up(provider._replace(model="")).names)


def newest(pattern: str, names: Iterable[str]) -> str:
    """Of the names that match, the one with the highest version."""
    matching = [name for name in names if pattern and re.fullmatch(pattern, name)]
    return max(matching, key=lambda name: [int(n) for n in re.findall("[0-9]{1,9}", name)], default="")


def _answer(home: str, question: list[str]) -> Any:
    spec = find_spec("genai_prices")
    if not spec or not spec.origin:
        raise LookupError("genai-prices is not installed")
    path, key, edition = os.path.join(home, "catalog.json"), " ".join(question), os.stat(spec.origin).st_ctime
    try:
        kept = store.read_json(path, VERSION)
    except PolicyError:  # damaged, and it can be made again
        kept = {}
    answers = kept.get("answers", {}) if kept.get("edition") == edition else {}
    if key not in answers or answers[key]["expires"] < time.time():
        answers[key] = _ask(os.path.dirname(os.path.dirname(spec.origin)), question)
        try:
            store.write_json(path, {"edition": edition, "answers": answers}, VERSION)
        except PolicyError as error:  # the next start asks again
            log("model: the catalogue's answer was not kept", error=error)
    return answers[key]


def _ask(packages: str, question: list[str]) -> Any:
    import subprocess  # 3 ms, which a start that finds its answer kept does not pay

    command = [sys.executable, "-I", _QUERY, packages, *question]
    try:
        return json.loads(
            subprocess.run(command, cwd="/", input=b"", capture_output=True, timeout=60, check=True).stdout
        )
    except subprocess.SubprocessError as error:
        raise LookupError(str(error)) from None
