"""The table in the manual is the table in the code."""

from pathlib import Path

from sluicegate.workflows.task.transitions import TABLE

MANUAL = Path(__file__).parents[2] / "docs/architecture.md"


def lines():
    for state, rows in TABLE.items():
        if rows:
            arrows = ", ".join(f"{row.event.__name__} → `{row.then.name}`" for row in rows)
            yield f"| `{state.name}` | {arrows} |"


def test_the_manual_shows_every_row():
    table = "\n".join(lines())

    assert table in MANUAL.read_text(encoding="utf-8"), f"the table should read:\n{table}"
