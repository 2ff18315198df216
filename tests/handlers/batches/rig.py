"""Plays the command's and the engine's parts around a batch handler."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

from sluicegate import Config, Running, Submitted, TaskSpec
from sluicegate.handlers.batches import discounted
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import Job
from sluicegate.model.records import Bundle
from sluicegate.model.usage import BATCHES, total
from sluicegate.store.bundles import CALL, Answer, BatchFiles, BundledCall
from sluicegate.testing import until
from tests.handlers.stub import submit

OPENAI, ANTHROPIC = "openai-chat", "anthropic-messages"
NAME = "bundle-1"


class Rig:
    def __init__(self, table, folder, ctx, task_queue="sluicegate"):
        places = {"storage": folder, "files": folder, "task_queue": task_queue}
        self.config = Config.parse({"handlers": {"x": table}} | places)
        self.catalog, self.folder, self.ctx = Catalog(self.config), folder, ctx
        self.direct = self.catalog.handler("x")
        self.estimate = self.catalog.estimate(TaskSpec(handler="x", params={"prompt": "row 0"}))
        self.estimate = discounted(self.direct, self.estimate)

    def write(self, rows=4, name=NAME):
        """Write the calls, which are so many or have these parameters, and return their task."""
        rows = [{"prompt": f"row {n}"} for n in range(rows)] if isinstance(rows, int) else rows
        calls = [BundledCall(f"r{n}", f"k{n}", row, self.estimate) for n, row in enumerate(rows)]
        self.files(name).folder.mkdir(parents=True, exist_ok=True)
        with self.files(name).calls.open("wb") as file:
            file.writelines(CALL.dump_json(call) + b"\n" for call in calls)
        usage = total(call.estimate for call in calls) | {BATCHES: Decimal(1)}
        bundle = Bundle(handler="x", usage=usage)
        spec = TaskSpec(
            handler="x", params={"file": name}, bundle=bundle, overlay=self.direct.overlay
        )
        self.handler = self.catalog.for_task(spec)
        return spec

    def files(self, name=NAME):
        """With paths in place of keys."""
        return BatchFiles(
            *(self.folder / self.config.task_queue / k for k in BatchFiles.named(name))
        )

    async def submit(self, rows=4, name=NAME):
        spec = self.write(rows, name)
        return _job(await submit(self.handler, spec.params, self.ctx))

    async def find(self, name=NAME, **times):
        ctx = replace(self.ctx, **{"not_before": datetime.now(UTC)} | times)
        return _job(await self.handler.find(self.handler.params_model(file=name), ctx))

    async def poll(self, job):
        return await self.handler.poll(job, self.ctx)

    async def follow(self, job):
        async def ended():
            nonlocal job
            if not isinstance(answer := await self.poll(job), Running):
                return answer
            job = Job(job.id, answer.state or job.state)
            return None

        return await until(ended)

    async def run(self, rows=4, name=NAME):
        return await self.follow(await self.submit(rows, name))

    def answers(self, name=NAME):
        return [
            *map(Answer.model_validate_json, self.files(name).answers.read_bytes().splitlines())
        ]

    def fates(self, name=NAME):
        """For each call its text, its error's code or its outcome."""
        return [_fate(answer) for answer in self.answers(name)]

    def kinds(self):
        return Counter(fate.partition(":")[0] for fate in self.fates())


def replies(count):
    return [f"Re: row {n}" for n in range(count)]


def _job(answer):
    return Job(answer.job_id, answer.state) if isinstance(answer, Submitted) else answer


def _fate(answer):
    if not (ending := answer.ending):
        return answer.outcome.value
    return ending.error.code if ending.error else ending.result["text"]
