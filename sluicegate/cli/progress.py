"""The progress bar of commands that work through many tasks."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from sluicegate.cli.common import err, note, safe
from sluicegate.model.units import format_duration

_LOG_SECONDS = 30


class _Pace(ProgressColumn):
    def render(self, task: Task) -> Text:
        if not task.speed:
            return Text("")
        rate = f"{task.speed:.1f}/s" if task.speed >= 1 else f"{task.speed * 60:.1f}/min"
        left = f", about {format_duration(task.time_remaining)} left" if task.time_remaining else ""
        return Text(rate + left)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, and yield the function that moves it on by one."""
    with Progress(
        TextColumn(label),
        BarColumn(),
        MofNCompleteColumn(),
        _Pace(),
        console=err,
        disable=not err.is_terminal,
        refresh_per_second=4,
        speed_estimate_period=300,
        # Lines for a terminal go above the bar. Lines for a pipe must stay in the pipe.
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yield the function that replaces a line on a terminal. A log gets it now and then."""
    logged_at = time.monotonic()

    def log(line: str) -> None:
        nonlocal logged_at
        if time.monotonic() > logged_at + _LOG_SECONDS:
            logged_at = time.monotonic()
            note(line)

    if not err.is_terminal:
        yield log
        return
    with Live(
        console=err, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as live:
        yield lambda line: live.update(Text(safe(line)), refresh=True)
