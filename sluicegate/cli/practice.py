"""`practice`: a provider on this machine, to learn on without a key or a bill."""

import asyncio
import json
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from sluicegate.cli.common import command, on_stop, say
from sluicegate.model.config import PRACTICE_PORT
from sluicegate.model.errors import BadInput
from sluicegate.model.usage import format_amount
from sluicegate.testing import Fault, RequestEntry, SimulatedProvider


def _chat(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Its language model")


@command
async def practice(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = PRACTICE_PORT,
    stated: Annotated[str | None, _chat("RATE", "Limits that its headers state.")] = None,
    hidden: Annotated[str | None, _chat("RATE", "Limits that only its 429s show.")] = None,
    shared: Annotated[str | None, _chat("RATE", "What another program takes of them.")] = None,
    server_errors: Annotated[float, _chat("SHARE", "Of calls, such as 0.01.")] = 0,
    broken_json: Annotated[float, _chat("SHARE", "Of answers in JSON.")] = 0,
    cached: Annotated[float, _chat("SHARE", "Of each call's input.")] = 0,
    reasoning_tokens: Annotated[int, _chat("N", "For each answer.")] = 0,
) -> None:
    provider = SimulatedProvider(job_seconds=1, port=port)
    provider.chat.set(
        stated=stated or (),
        hidden=hidden or (),
        shared=shared or (),
        server_errors=server_errors,
        broken_json=broken_json,
        cached=cached,
        reasoning_tokens=reasoning_tokens,
    )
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
    if bill := log.used("usd"):
        say(f"The language model's bill: {format_amount(bill)} usd.")


def _lose_answer_if_asked(submit: RequestEntry) -> Fault | None:
    return Fault.dropped() if submit.params.get("lose_answer") else None
