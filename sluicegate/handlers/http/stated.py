"""Reads the limits that a provider states in the headers of its replies."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import http_sf
import httpx

from sluicegate.handlers.contract import Stated
from sluicegate.handlers.http.tables import LimitHeaders, LimitStyle
from sluicegate.model.errors import BadInput
from sluicegate.model.units import LONGEST
from sluicegate.model.usage import TASKS, parse_amount


def _named(pattern: str, kind: str, unit: str, per: float = 60) -> LimitHeaders:
    limit, remaining = (pattern.format(kind=kind, figure=each) for each in ("limit", "remaining"))
    return LimitHeaders(limit=limit, remaining=remaining, per=per, unit=unit)


_OPENAI = "x-ratelimit-{figure}-{kind}"
_ANTHROPIC = "anthropic-ratelimit-{kind}-{figure}"
_STYLES = {
    "openai": [_named(_OPENAI, "requests", TASKS), _named(_OPENAI, "tokens", "tokens")],
    "groq": [_named(_OPENAI, "requests", TASKS, 86400), _named(_OPENAI, "tokens", "tokens")],
    "anthropic": [
        _named(_ANTHROPIC, "requests", TASKS),
        _named(_ANTHROPIC, "input-tokens", "input_tokens"),
        _named(_ANTHROPIC, "output-tokens", "output_tokens"),
    ],
}
_TIGHTEST_TOKENS = _named(_ANTHROPIC, "tokens", "tokens")
"""Beside Anthropic's limits on input and output, it only repeats one of them."""


def stated_limits(
    headers: httpx.Headers, sources: Sequence[LimitStyle | LimitHeaders]
) -> Iterator[Stated]:
    """Yield each limit that makes sense. Some servers send -1 or 0 where they have none."""
    for source in sources:
        if source == "ietf":
            yield from _policies(headers)
            continue
        named = _STYLES[source] if isinstance(source, str) else [source]
        if source == "anthropic" and not any(e.limit in headers for e in named if e.unit != TASKS):
            named = [*named, _TIGHTEST_TOKENS]
        for each in named:
            if amount := _amount(headers.get(each.limit)):
                remaining = _amount(headers.get(each.remaining or ""))
                yield Stated(amount, each.per, each.unit, remaining)


def _policies(headers: httpx.Headers) -> Iterator[Stated]:
    """Such as `RateLimit-Policy: "a";q=100;w=60`, with `RateLimit: "a";r=50`."""
    left = {str(name): said.get("r") for name, said in _items(headers.get("ratelimit", ""))}
    for name, said in _items(headers.get("ratelimit-policy", "")):
        # In earlier drafts the item is the amount, as in `100;w=60`.
        amount, seconds = _amount(said.get("q", name)), _amount(said.get("w"))
        if amount and seconds and seconds <= LONGEST and said.get("qu", "requests") == "requests":
            yield Stated(amount, float(seconds), TASKS, _amount(left.get(str(name))))


def _items(field: str) -> Any:
    with suppress(ValueError):
        return http_sf.parse(field.encode(), tltype="list")
    return []


def _amount(value: object) -> Decimal | None:
    with suppress(BadInput):
        return parse_amount(value)
    return None
