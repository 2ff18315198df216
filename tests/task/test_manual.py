"""The manual names the states that the code has."""

import re
from pathlib import Path

from sluicegate.workflows.task import states

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


def state_names():
    classes = [
        c for c in vars(states).values() if isinstance(c, type) and issubclass(c, states.State)
    ]
    return [each.__name__ for each in classes if not each.__subclasses__()]


def test_the_architecture_lists_every_state_in_order():
    section = ARCHITECTURE.read_text().partition("## The task's states")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)

    assert re.findall(r"`(\w+)`", " ".join(first_cells)) == state_names()
