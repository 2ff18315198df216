"""A run's evidence as a row of a Markdown table, and its violations."""

import sys
from collections import Counter, defaultdict

from sluicegate import Status
from sluicegate.testing.log import Log
from tests.chaos.attention_judge import seconds_until_named
from tests.chaos.judge import readings
from tests.chaos.plan import ACCOUNT, CONCURRENCY, KEY, PAGE_RATE, PROVIDERS, RATE, TENANT
from tests.chaos.usage_judge import billed_pages

_SHOWN = 5
_FINAL = [status for status in Status if status.final]
_COLUMNS = [
    "Seed",
    "Tasks",
    "Faults",
    *(f"`{status}`" for status in _FINAL),
    "Peak rates",
    "Peak account",
    "Peak provider",
    "Peak tenant",
    "Peak key",
    "Peak pages",
    "Thawed requests",
    "Rates afterwards",
    "Callbacks taken",
    "Vanished tasks",
    "Pages billed, counted",
    "Files read",
    "Lasting faults, slowest named",
    "Violations",
    "Seconds",
]


def header():
    return f"{_line(_COLUMNS)}\n{_line(['---'] * len(_COLUMNS))}"


def row(seed, evidence, violations, seconds):
    ids = {spec.id for spec in evidence.specs}
    statuses = Counter(record.status for id, record in evidence.records.items() if id in ids)
    # Peaks under a changed limit are judged too, but would not compare with the file's.
    usual = [r for r in readings(evidence) if r.limit == evidence.limits[r.kind, r.subject]]

    named = [s for fault in evidence.lasting if (s := seconds_until_named(fault)) is not None]

    def peak(kind, subject=None):
        uses = ((r.used, r.limit) for r in usual if r.kind == kind and subject in (None, r.subject))
        return "{} of {}".format(*max(uses, default=(0, "-")))

    return _line(
        [
            seed,
            len(ids),
            evidence.faults.total(),
            *(statuses[status] for status in _FINAL),
            ", ".join(peak(RATE, provider) for provider in PROVIDERS),
            *map(peak, (ACCOUNT, CONCURRENCY, TENANT, KEY, PAGE_RATE)),
            len(evidence.thawed()),
            ", ".join(f"{evidence.bursts.get(name, Log()).peak_rate()}/s" for name in PROVIDERS),
            sum(each.status == 200 for log in evidence.logs.values() for each in log.callbacks),
            len(evidence.vanished),
            f"{billed_pages(evidence)}, {sum(row.usage.get('pages', 0) for row in evidence.usage)}",
            len(evidence.files),
            f"{len(evidence.lasting)}, {max(named, default=0):.0f} s",
            len(violations),
            round(seconds),
        ]
    )


def complain(violations):
    by_check = defaultdict(list)
    for check, message in violations:
        by_check[check].append(message)
    for check, messages in by_check.items():
        print(
            f"VIOLATED {check} ({len(messages)}):", *messages[:_SHOWN], sep="\n  ", file=sys.stderr
        )


def _line(cells):
    return f"| {' | '.join(map(str, cells))} |"
