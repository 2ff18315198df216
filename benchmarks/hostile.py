"""Requests within the size limit that are made to cost a server as much as they can."""

import json
from collections.abc import Iterator
from typing import NamedTuple

_SIZE = 4 * 2**20 - 1000
_FORM = "application/x-www-form-urlencoded"


class Hostile(NamedTuple):
    name: str
    role: str
    path: str
    body: str | None = None
    kind: str = "application/json"


def _json(**fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _keys(count: int, value: object = 0) -> dict[str, object]:
    return {f"{number:x}": value for number in range(count)}


def _list(item: str, size: int = _SIZE) -> str:
    return f"[{','.join([item] * (size // (len(item) + 1)))}]"


def requests() -> Iterator[Hostile]:
    """Some are far past a limit on values, and some just within it, which costs more."""
    yield from _of_tenants()
    yield from _of_operators()


def _of_tenants() -> Iterator[Hostile]:
    for name, only in {
        "numbers": _list("0"),
        "empty lists": _list("[]"),
        "empty texts": _list('""'),
        "long numbers": _list("9" * 4000),
        "deep lists": "[" * _SIZE,
        "lists just within the count": _list("[]", 500_000),
        "one number": "9" * _SIZE,
        "one fraction": "0." + "9" * _SIZE,
        "escapes": '"' + '\\"' * (_SIZE // 2) + '"',
        "1,000 wrong statuses": _list("0", 2000),
    }.items():
        yield Hostile(f"only: {name}", "tenant", "/v1/tasks/a/cancel", f'{{"only":{only}}}')
    dense = [0] * 131_000
    tasks: dict[str, dict[str, object]] = {
        "300,000 unknown keys": _keys(300_000),
        "9,999 unknown keys": _keys(9999),
        "10,000 wrong amounts": {"usage": _keys(10_000, "x")},
        "a huge amount": {"usage": {"pages": "1e999999999"}},
        "a long duration": {"timeout": "1" * 32_000 + "x"},
        "a long text": {"params": {"x": "x" * _SIZE}},
        "the densest task": {"params": {"x": dense}, "metadata": {"x": dense}, "delay": "1h"},
        "170,000 keys of metadata": {"metadata": _keys(170_000)},
    }
    for name, fields in tasks.items():
        yield Hostile(name, "tenant", "/v1/tasks", _json(handler="job", **fields))
    for name, form in {
        "fields": "a=1&" * (_SIZE // 4),
        "percent signs": "confirmation=" + "%" * _SIZE,
        "percent signs just within the count": "confirmation=" + "%-" * 349_000,
        "one long field": "priority=" + "1" * _SIZE,
        "a confirmation": "confirmation=" + "x" * 3_500_000,
    }.items():
        yield Hostile(f"form: {name}", "tenant", "/tasks/a/cancel", form, _FORM)
    parts = '--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n' * 80_000
    yield Hostile("multipart", "tenant", "/sign-in", parts, "multipart/form-data; boundary=b")
    yield Hostile("1,500 filters", "tenant", "/v1/tasks?" + "status=FAILED&" * 1500)
    yield Hostile("a long path", "tenant", "/v1/tasks/" + "%2F/" * 8000)
    yield Hostile("a callback", "tenant", "/callbacks/x", _list("[]"))


def _of_operators() -> Iterator[Hostile]:
    plan = {"quota": 1, "weight": 2, "budget": ["5 pages/day"], "timezone": "Europe/Paris"}
    for name, plans in {
        "10,000 wrong plans": _keys(10_000, _keys(8)),
        "10,000 plans, the last wrong": _keys(9999, plan) | {"last": {"quota": "x"}},
        "80,000 budgets": _keys(9999, {"budget": [f"1 u{n}/day" for n in range(8)]}) | {"z": 0},
        "long budgets": _keys(120, {"budget": "1" * 32_000}),
    }.items():
        yield Hostile(name, "operator", "/v1/tenants", _json(tenants=plans))
    yield Hostile(
        "1,000 wrong tasks", "operator", "/v1/bulk/submit", _json(tasks=[_keys(98)] * 1000)
    )
    for name, payloads in {
        "empty payloads": [{}] * 1_000_000,
        "1,000 payloads": [{"metadata": _keys(3, "AAAA"), "data": "A" * 4000}] * 1000,
        "keys of metadata": [{"metadata": _keys(170_000, "")}],
        "tables of metadata": [{"metadata": _keys(20, "")}] * 1000,
    }.items():
        yield Hostile(f"codec: {name}", "operator", "/codec/decode", _json(payloads=payloads))
