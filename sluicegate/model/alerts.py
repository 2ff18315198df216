"""An entry in the list of what needs attention."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, Self, get_args

from pydantic import BaseModel

from sluicegate.model.usage import format_amount

if TYPE_CHECKING:
    from sluicegate.model.reports import LimitUse

_Error = Literal[
    "no_worker",
    "stopped",
    "failing",
    "hanging",
    "stuck",
    "polls",
    "policy",
    "missing_result",
    "unknown_outcome",
    "delivery",
]
AlertKind = Literal[_Error, "refused", "paused", "budget", "files_differ"]
ALERT_KINDS: tuple[AlertKind, ...] = get_args(AlertKind)
"""The gravest first."""

NEARLY_SPENT = Decimal("0.9")


class Alert(BaseModel):
    """Something that needs a person."""

    kind: AlertKind
    key: str
    """It stays the same for as long as the cause lasts, while the text may change."""
    level: Literal["error", "warning"]
    """An error keeps tasks from succeeding, or results from arriving, and nobody chose that."""
    text: str
    detail: str | None = None
    """A provider's own words, which may quote a task."""
    provider: str | None = None
    account: str | None = None
    handler: str | None = None
    tenant: str | None = None
    task: str | None = None
    count: int = 1
    """More than 1 if it stands for the rest of its kind, which are too many to list."""

    @classmethod
    def of(
        cls,
        kind: AlertKind,
        text: str,
        *,
        detail: str | None = None,
        about: Iterable[str | None] | None = None,
        **names: str | None,
    ) -> Self:
        """`about` tells it from others of its kind at its provider. By default the names do."""
        parts = [kind, names.get("provider"), *(names.values() if about is None else about)]
        key = "/".join(dict.fromkeys(filter(None, parts)))
        level = "error" if kind in get_args(_Error) else "warning"
        fields = {"kind": kind, "key": key, "level": level, "text": text, "detail": detail}
        return cls.model_validate(fields | names)

    def __str__(self) -> str:
        return f"{self.text}: {self.detail}" if self.detail else self.text


def budget_alerts(whose: str, limits: Iterable["LimitUse"], **names: str) -> Iterator[Alert]:
    """A budget of 0 is a way to shut somebody out, and shows once a task runs into it."""
    for each in limits:
        if each.kind == "budget" and 0 < NEARLY_SPENT * each.limit <= each.used:
            spent = "spent" if each.used >= each.limit else "nearly spent"
            text = f"{whose} has {spent} its budget: {format_amount(each.used)} of {each.name}"
            yield Alert.of("budget", text, about=[*names.values(), each.name], **names)
