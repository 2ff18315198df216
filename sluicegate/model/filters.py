"""The filters that pick tasks. The commands, the API and the dashboard derive theirs from these."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal, TypedDict, cast, get_type_hints

from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.records import LONGEST_ID, LONGEST_NAME, Status, TaskSummary, check_printable
from sluicegate.model.times import Moment, parse_moment

_MOST_STATUSES = 50


@dataclass(frozen=True)
class Definition:
    """What a filter takes, and what it means."""

    kind: Literal["status", "name", "prefix", "time"]
    help: str
    matches: Callable[[Any, TaskSummary], bool]
    """Whether a task passes, given the filter's checked value."""

    def check(self, value: object, timezone: str | None, *, typed: bool = False) -> Any:
        """Return the value in its normal form, or raise `BadInput`."""
        if typed and value == "":  # An unset shell variable must not widen a change to every task.
            raise BadInput("it is empty")
        if self.kind == "status":
            return _statuses(value)
        if self.kind == "time":
            return parse_moment(value, timezone, typed=typed)
        if not isinstance(value, str):
            raise BadInput("must be one piece of text")
        if self.kind == "name":
            return check_printable(value, LONGEST_NAME)
        if len(value) > LONGEST_ID or not value.isprintable():
            raise BadInput(f"must be printable text of at most {LONGEST_ID} characters")
        return value


def _name(field: str, help: str) -> Definition:
    return Definition("name", help, lambda name, task: getattr(task, field) == name)


class Filters(TypedDict, total=False):
    """Which tasks. A task must pass every filter that is given."""

    status: Annotated[
        Status | str | Iterable[Status | str] | None,
        Definition(
            "status",
            "Such as FAILED. Repeat it, or separate with commas.",
            lambda statuses, task: task.status in statuses,
        ),
    ]
    id_prefix: Annotated[
        str | None,
        Definition(
            "prefix", "Tasks whose ids begin so.", lambda prefix, task: task.id.startswith(prefix)
        ),
    ]
    tenant: Annotated[str | None, _name("tenant", "Tasks of this tenant.")]
    provider: Annotated[str | None, _name("provider", "Tasks at this provider.")]
    handler: Annotated[str | None, _name("handler", "Tasks of this handler.")]
    account: Annotated[str | None, _name("account", "Tasks of this account.")]
    error: Annotated[
        str | None,
        Definition(
            "name",
            "Tasks whose error has this code, such as job_failed.",
            lambda code, task: task.error is not None and task.error.code == code,
        ),
    ]
    since: Annotated[
        Moment | None,
        Definition(
            "time",
            "Tasks created in the last 2h, or since an ISO 8601 time.",
            lambda time, task: task.created_at >= time,
        ),
    ]
    until: Annotated[
        Moment | None,
        Definition(
            "time",
            "Tasks created more than 2h ago, or before an ISO 8601 time.",
            lambda time, task: task.created_at < time,
        ),
    ]
    ended_since: Annotated[
        Moment | None,
        Definition(
            "time",
            "Tasks that ended in the last 2h, or since an ISO 8601 time.",
            lambda time, task: task.ended_at is not None and task.ended_at >= time,
        ),
    ]


FILTERS: dict[str, Definition] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Filters, include_extras=True).items()
}
USAGE_FILTERS = {
    "since": "Jobs of the last 2h, or since an ISO 8601 time. Default: 30d.",
    "until": "Jobs from before then.",
    "tenant": "Jobs of this tenant.",
    "provider": "Jobs at this provider.",
    "handler": "Jobs of this handler.",
}
"""The filters that `usage` takes, with their help. There they pick jobs, and not tasks."""


def check_filters(
    filters: Mapping[str, Any], timezone: str | None, *, typed: bool = False
) -> Filters:
    """Return the filters in their normal form, or raise `BadInput`.

    There, a filter that matches all is left out, `status` is a list and times are in UTC. That form
    passes unchanged, also after a trip through JSON. `typed` is as for `parse_duration`.
    """
    checked = {}
    for name, value in filters.items():
        if name not in FILTERS:
            raise BadInput(unknown_name("filter", name[:60], FILTERS))
        try:
            if value is not None and (normal := FILTERS[name].check(value, timezone, typed=typed)):
                checked[name] = normal
        except BadInput as error:
            # A complaint about a status says so itself.
            raise BadInput(str(error) if name == "status" else f"{name}: {error}") from None
    return cast(Filters, checked)


def statuses_of(filters: Filters) -> list[Status]:
    """Those that checked filters name."""
    return cast(list[Status], filters.get("status", []))


def describes(filters: Filters, task: TaskSummary) -> bool:
    """Whether a task passes filters that have been checked."""
    return all(FILTERS[name].matches(value, task) for name, value in filters.items())


def _statuses(value: object) -> list[Status]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    parts = (part for item in items for part in str(item).split(",", _MOST_STATUSES))
    names = [part.strip()[:60].upper() for part in islice(parts, _MOST_STATUSES + 1)]
    if len(names) > _MOST_STATUSES:
        raise BadInput(f"at most {_MOST_STATUSES} statuses can be listed")
    for name in names:
        if name not in Status.__members__:
            raise BadInput(unknown_name("status", name, Status.__members__))
    return [Status(name) for name in dict.fromkeys(names)]
