"""Run by catalog.py, as `catalog_query.py PACKAGES PROVIDER URL MODEL`. Prints what the catalogue knows."""

import json
import re
import sys
import time
from datetime import UTC, datetime
from typing import Any


def main(packages: str, provider_id: str, url: str, name: str) -> dict[str, Any]:
    sys.path.append(packages)  # -I leaves out a user's own site-packages
    from genai_prices.data_snapshot import get_snapshot

    catalog, found = get_snapshot(), {"window": 0, "prices": [], "names": [], "expires": 2**53}
    if not name:
        return found | {
            "names": [model.id for model in catalog.find_provider(None, provider_id, None).models]
        }
    bare = re.sub(r"^.*(/|anthropic\.)", "", name)  # a gateway's name for a maker's model
    for model_name, by_id, by_url in (name, provider_id or None, url or None), (bare, None, None):
        try:
            model = catalog.find_provider_model(model_name, None, by_id, by_url)[1]
        except LookupError:
            continue
        if isinstance(model.prices, list):  # they depend on the date or the hour
            found["expires"] = time.time() + 3600
        prices = _tiers(model.get_prices(datetime.now(UTC)))
        return found | {"window": model.context_window or 0, "prices": prices}
    return found


def _tiers(prices: Any) -> list[list[float]]:
    """Rows in the order of `Price`'s fields."""
    rates = [
        getattr(prices, f"{kind}_mtok", None) for kind in ("input", "output", "cache_read", "cache_write")
    ]
    if rates[0] is None:
        return []
    rates = [rates[0] if rate is None else rate for rate in rates]
    starts = sorted({0, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))})
    return [[*(_rate(rate, start) for rate in rates), start] for start in starts]


def _rate(rate: Any, start: int) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
