"""`practice`: a provider on this machine, to learn on without a key or a bill."""

import asyncio
import json
from contextlib import ExitStack
from typing import Annotated

import typer

from sluicegate.cli.common import command, on_stop, say
from sluicegate.model.errors import BadInput
from sluicegate.testing import Fault, RequestEntry, SimulatedProvider


@command
async def practice(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8250,
) -> None:
    provider = SimulatedProvider(job_seconds=1, port=port)
    provider.on_submit.rule = _lose_answer_if_asked
    stop = asyncio.Event()
    on_stop(stop.set)
    with ExitStack() as stack:
        try:
            stack.enter_context(provider)
        except OSError as error:
            raise BadInput(f"cannot listen on port {port}: {error.strerror}") from None
        say(f"Practice provider: {provider.url}")
        log, shown = provider.log, 0
        while not stop.is_set():
            await asyncio.sleep(0.1)
            for job in log.jobs[shown:]:
                say(f"Job {job.id}: {json.dumps(job.params, ensure_ascii=False)}")
                shown += 1
    say(f"Jobs: {len(log.jobs)}. Most submits in a second: {log.peak_rate()}.")


def _lose_answer_if_asked(submit: RequestEntry) -> Fault | None:
    return Fault.dropped() if submit.params.get("lose_answer") else None
