"""The two providers of a run of many rows, each with its faults. Leaving one fills the evidence."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import NamedTuple

from benchmarks import reviews
from benchmarks.fast_model import fast_model
from benchmarks.labelling import batch_vendor
from sluicegate.testing import Fault
from tests.chaos.rows_judge import Bill, price

PRESETS = {"openai": "openai-chat", "anthropic": "anthropic-messages"}
_BATCH_SECONDS = 2
_BAD_CREATES = ["full queue", "lost create", "expiry"]
_BAD_LINES = dict.fromkeys(["missing", "repeated", "unknown", "errors"], 0.005)


class Provider(NamedTuple):
    progress: Callable[[], Awaitable[float]]
    """About how many rows' work is done."""
    half_price: Decimal
    """About half of what a row costs."""
    options: tuple[str, ...] = ()


@asynccontextmanager
async def direct(evidence, directory, chance):
    # A 429 stops all calls for a second, so there are about 15 whatever the size.
    shares = {"throttled": min(0.005, 15 / evidence.rows), "errors": 0.005, "dropped": 0.003}
    async with fast_model(seed=chance.getrandbits(32), **shares) as model:
        limits = {"rate": f"{evidence.limit}/s", "concurrency": evidence.limit}
        reviews.write_config(directory, model.url, limits)
        yield Provider(model.answered, Decimal("0.00005"))
        evidence.calls = await model.log()
    for call in evidence.calls:
        if call.billed:
            usd = price(call.input_tokens, call.output_tokens)
            evidence.bills.append(Bill(call.row, call.at, usd, call.end if call.status else None))
        if call.status != 200:
            evidence.faults[str(call.status or "dropped")] += 1


@asynccontextmanager
async def batched(evidence, directory, chance, api):
    with batch_vendor() as vendor:
        vendor.reply_seconds = 0.3  # so that a kill can fall between a request and its reply
        batches = vendor.batches
        batches.set(seconds=_BATCH_SECONDS, **_BAD_LINES)
        # Each fault comes early, since a small run makes few batches.
        first = chance.sample(_BAD_CREATES, len(_BAD_CREATES))
        later = (chance.choice(_BAD_CREATES + [""] * 6) for _ in itertools.count())
        creates, uploads = itertools.chain(first, later), itertools.count()

        def on_create(_):
            fault = next(creates)
            evidence.faults.update([fault] if fault else [])
            room = 0 if fault == "full queue" else None
            batches.set(queue_requests=room, expiries=fault == "expiry")
            return Fault.dropped() if fault == "lost create" else None

        def on_upload(_):
            if next(uploads) % 5:
                return None
            evidence.faults["lost upload"] += 1
            return Fault.dropped()

        async def progress():
            """Half for being with the vendor, so that kills also meet uploads and look-ups."""
            await asyncio.to_thread(batches.catch_up)
            waiting = sum(len(batch.requests) - batch.done for batch in batches.running)
            return len(vendor.log.jobs) + waiting / 2

        batches.on_create.rule, batches.on_upload.rule = on_create, on_upload
        reviews.write_config(directory, vendor.url, {}, preset=PRESETS[api])
        yield Provider(progress, Decimal("0.000015"), ("--batch-api",))
    _read_batches(evidence, vendor, keeps_batches=api == "openai")


def _read_batches(evidence, vendor, keeps_batches):
    batches = vendor.batches
    delivered = Counter(
        line.body["id"]
        for batch in batches.created
        for line in batch.lines
        if line.status == 200 and not line.custom_id.startswith("unknown-")
    )
    for job in vendor.log.jobs:
        is_line = job.id.startswith("batch_")
        answered_at = None if is_line and not delivered[job.id] else job.end
        row = reviews.marker_in(job.params)
        evidence.bills.append(Bill(row, job.start, job.usage["usd"], answered_at, is_line))
    evidence.faults["missing line"] = sum(bill.answered_at is None for bill in evidence.bills)
    evidence.faults["repeated line"] = sum(count > 1 for count in delivered.values())
    # OpenAI has no way to delete a batch, only its files.
    left = batches.running if keeps_batches else batches.held
    evidence.left_at_vendor = [*batches.files, *(batch.id for batch in left)]
