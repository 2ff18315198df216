"""How far a run has got, and the line that says so."""

from decimal import Decimal
from typing import NamedTuple

from sluicegate.model.units import format_duration
from sluicegate.model.usage import TASKS, Usage, format_amount


class Standing(NamedTuple):
    done: int
    total: int
    failed: int
    """Of those that are done."""
    speed: float
    """In rows a second."""
    spent: Usage
    """By all runs of the batch."""
    pace: str
    """The limit that the next row waits for, if any."""

    def line(self, priced_units: list[str]) -> str:
        """It shows money if there are prices, and otherwise the other units."""
        parts = [f"{self.done:,} of {self.total:,} rows"]
        if self.failed:
            parts.append(f"{self.failed:,} unsuccessful")
        if self.speed:
            parts.append(f"{self.speed:.1f}/s" if self.speed >= 1 else f"{self.speed * 60:.1f}/min")
        units = priced_units or [unit for unit in self.spent if unit != TASKS]
        parts += (f"{rounded(self.spent[unit])} {unit}" for unit in units if self.spent.get(unit))
        if self.speed and self.done < self.total:
            parts.append(
                f"about {format_duration(round((self.total - self.done) / self.speed))} left"
            )
        return ", ".join(parts) + (f"; {self.pace}" if self.pace else "")


def rounded(amount: Decimal) -> str:
    """To three digits, or to whole units if it has more."""
    return f"{amount:,.0f}" if amount >= 100 else format_amount(Decimal(f"{amount:.3g}"))
