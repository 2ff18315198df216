"""The limits that a provider states in its headers."""

import httpx
import pytest

from sluicegate import ConfigError, Stated
from tests.handlers.stub import acme, load

OPENAI = {
    "x-ratelimit-limit-requests": "500",
    "x-ratelimit-remaining-requests": "0",
    "X-RateLimit-Limit-Tokens": "30000",
}
REQUESTS, TOKENS = Stated(500, 60, "tasks", 0), Stated(30_000, 60, "tokens")
ANTHROPIC = {
    "anthropic-ratelimit-requests-limit": "50",
    "anthropic-ratelimit-tokens-limit": "8000",
    "anthropic-ratelimit-input-tokens-limit": "30000",
    "anthropic-ratelimit-output-tokens-limit": "8000",
    "anthropic-ratelimit-output-tokens-remaining": "7000",
}
CHAT = {"preset": "openai-chat"}
IETF = acme(limit_headers="ietf")


@pytest.mark.parametrize(
    ("table", "headers", "stated"),
    [
        (CHAT, OPENAI, [REQUESTS, TOKENS]),
        (CHAT | {"limit_headers": False}, OPENAI, []),
        (
            CHAT | {"base_url": "https://api.groq.com/openai/v1"},
            OPENAI,
            [Stated(500, 86400, "tasks", 0), TOKENS],
        ),
        (
            {"preset": "anthropic-messages"},
            ANTHROPIC,
            [
                Stated(50, 60, "tasks"),
                Stated(30_000, 60, "input_tokens"),
                Stated(8000, 60, "output_tokens", 7000),
            ],
        ),
        ({"preset": "anthropic-messages"}, {"anthropic-ratelimit-tokens-limit": "30000"}, [TOKENS]),
        (acme(), OPENAI, []),
        (acme(limit_headers="openai"), OPENAI, [REQUESTS]),
        (
            acme(
                usage={"pages": 1},
                limit_headers={"limit": "Quota", "remaining": "Left", "per": "1h", "unit": "pages"},
            ),
            {"quota": "100", "left": "7"},
            [Stated(100, 3600, "pages", 7)],
        ),
        (
            IETF,
            {
                "RateLimit-Policy": '"a,b";q=100;w=60, "day";q=900;w=86400, "c";q=9;w=1;qu="bytes"',
                "RateLimit": '"day";r=50;t=30',
            },
            [Stated(100, 60, "tasks"), Stated(900, 86400, "tasks", 50)],
        ),
        (IETF, {"RateLimit-Policy": "100;w=10"}, [Stated(100, 10, "tasks")]),
    ],
)
def test_each_style_of_headers(table, headers, stated):
    assert load(table).limits_in(httpx.Headers(headers)) == stated


@pytest.mark.parametrize(
    "value", ["-1", "0", "", "NaN", "1e99", "many", '"a";q=1', '"a";q=1;w=0', "(1 2);w=1", "é;;"]
)
def test_a_header_that_makes_no_sense_states_nothing(value):
    names = (b"x-ratelimit-limit-requests", b"ratelimit-policy", b"ratelimit")
    assert load(CHAT).limits_in(httpx.Headers([(name, value.encode()) for name in names])) == []


def test_anthropic_returns_the_unused_estimate_and_openai_does_not():
    assert "output_tokens" in load({"preset": "anthropic-messages"}).refunded_units
    assert not load(CHAT).refunded_units


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"limit_headers": "opnai"}, "limit_headers.*'openai'"),
        ({"limit_headers": {"limit": "quota"}}, "per: Field required"),
        ({"limit_headers": {"limit": "a", "per": 1, "unit": "pages"}}, "limit_headers: unknown"),
        ({"refunded_units": ["pages"]}, "refunded_units: unknown unit"),
    ],
)
def test_a_mistake_in_the_table_is_refused(keys, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(acme(**keys))
