"""Each feature, as each interface spells it."""

import csv
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openpyxl import Workbook

from sluicegate import Status, TaskSpec

HELD = "held"
"""A paused provider, at which tasks wait to be changed."""


@dataclass(frozen=True)
class Feature:
    """An interface that is left out does not have it."""

    name: str
    python: Callable[[Any], object] | None = None
    """It is given a `Client` or a `BlockingClient`."""
    command: str | None = None
    api: tuple[str, Mapping[str, Any] | bytes | None] | None = None
    """A path, and the body if it is a POST."""
    page: tuple[str, Mapping[str, Any] | None] | None = None
    """A path, and the form if it is a POST."""
    leaves: tuple[Mapping[str, Any], int] | None = None
    """Filters, and the number of tasks that they match afterwards."""


def reads(ended: int, result: str, waiting: str) -> list[Feature]:
    """`result` and `waiting` are the ids of a task that has succeeded and of one that waits."""
    return [
        Feature(
            "get, a result of 1 and 10 MiB",
            lambda client: client.get(result),
            f"get {result}",
            (f"/tasks/{result}", None),
            (f"/tasks/{result}", None),
        ),
        Feature(
            "list 50 and 500 (the dashboard shows one page)",
            lambda client: client.list(limit=ended),
            f"list --limit {ended}",
            (f"/tasks?limit={ended}", None),
            ("/tasks", None),
        ),
        Feature("count", lambda client: client.count(), api=("/count", None)),
        Feature(
            "count by time", lambda client: client.count(since="1h"), api=("/count?since=1h", None)
        ),
        Feature(
            "why",
            lambda client: client.why(waiting),
            f"why {waiting}",
            (f"/tasks/{waiting}/why", None),
            (f"/tasks/{waiting}", None),
        ),
        Feature("status", lambda client: client.status(), "status", ("/status", None), ("/", None)),
        Feature(
            "usage",
            lambda client: client.usage(by="tenant"),
            "usage --by tenant",
            ("/usage?by=tenant", None),
            ("/usage", None),
        ),
    ]


def controls() -> list[Feature]:
    pausing = [
        Feature(
            name,
            lambda client, name=name: getattr(client, name)("acme"),  # type: ignore[misc]
            f"{name} acme",
            (f"/providers/acme/{name}", {}),
            (f"/providers/acme/{name}", {}),
        )
        for name in ("pause", "resume")
    ]
    limit = Feature(
        "limit",
        lambda client: client.limit_tenant("limited", 5),
        "limit tenant limited 5",
        ("/limits/tenant", {"tenant": "limited", "quota": 5}),
        ("/limits/quota?tenant=limited", {"amount": 5}),
    )
    return [*pausing, limit]


def changes(many: int, tenant: str, owner: str, folder: Path) -> list[Feature]:
    """The life of `many` new tasks of `tenant`, and then erasing as many of `owner`."""
    one = {"params": {"text": "x" * 2000 * many}, "provider": HELD}
    tasks = [{"params": {"n": n}, "tenant": tenant, "provider": HELD} for n in range(many)]
    file = folder / f"{tenant}.csv"
    file.write_text("\n".join(["n", *map(str, range(many))]))
    ours = {"tenant": tenant}

    def by_filter(
        name: str, python: Callable[[Any], object], takes: Status, leaves: Status, **to: int
    ) -> Feature:
        options = "".join(f" --{option} {value}" for option, value in to.items())
        return Feature(
            f"{name} 5 and 50 by filter",
            python,
            f"{name} --tenant {tenant} --status {takes} --yes{options}",
            (f"/bulk/{name}", {"filter": ours | {"status": [takes]}} | ({"to": to} if to else {})),
            (f"/many/{name}?tenant={tenant}&status={takes}", to),
            (ours | {"status": leaves}, many),
        )

    waits, canceled = Status.PENDING_SUBMIT, Status.CANCELED
    return [
        Feature(
            "submit, 10 and 100 kB of parameters",
            lambda client: client.submit("job", **one),
            f"submit job {json.dumps(one['params'], separators=(',', ':'))} --provider {HELD}",
            ("/tasks", {"handler": "job", **one}),
        ),
        Feature(
            "submit 5 and 50",
            lambda client: client.submit_many(TaskSpec.parse(handler="job", **t) for t in tasks),
            f"submit job --file {file} --tenant {tenant} --provider {HELD}",
            ("/bulk/submit", {"tasks": [{"handler": "job", **task} for task in tasks]}),
            leaves=(ours, many),
        ),
        by_filter(
            "change",
            lambda client: client.change_many({"priority": 1}, **ours),
            waits,
            waits,
            priority=1,
        ),
        by_filter("cancel", lambda client: client.cancel_many(**ours), waits, canceled),
        by_filter(
            "retry", lambda client: client.retry_many(status=canceled, **ours), canceled, waits
        ),
        Feature(
            "erase 5 and 50 by filter",
            lambda client: client.erase_many(tenant=owner),
            f"erase --tenant {owner} --yes",
            ("/bulk/erase", {"filter": {"tenant": owner}}),
            (f"/many/erase?tenant={owner}", {}),
            leaves=({"tenant": owner}, 0),
        ),
    ]


def files(size: int, task: str, folder: Path) -> list[Feature]:
    """`task` has a kept file of this size."""
    (file := folder / "upload.bin").write_bytes(content := os.urandom(size))
    return [
        Feature(
            "upload 10 and 100 MiB",
            lambda client: client.upload(file),
            api=("/files?name=upload.bin", content),
        ),
        Feature(
            "copy a kept file of 10 and 100 MiB",
            lambda client: client.task(task).save(folder / "saved"),
            f"get {task} --save {folder / 'saved'}",
            (f"/tasks/{task}/files/0", None),
        ),
        Feature("make a tenant's token", api=("/tokens", {"tenant": "any"})),
    ]


def checks(rows: int, folder: Path) -> list[Feature]:
    table = [("id", "tenant", "url", "pages")]
    table += [(f"r{n}", f"t{n % 50}", f"https://files.example/{n}.pdf", "1-3") for n in range(rows)]
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in table:
        sheet.append(row)
    book.save(folder / "rows.xlsx")
    return [
        Feature(
            f"check a {kind} of 2,000 and 20,000 rows",
            command=f"run job --dry-run --file {folder / name} --out {folder / 'out.csv'}",
        )
        for kind, name in (("CSV", "rows.csv"), ("workbook", "rows.xlsx"))
    ]
