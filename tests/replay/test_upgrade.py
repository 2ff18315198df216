"""The upgrade, on every run that the releases' recordings have."""

import dataclasses
from datetime import UTC
from itertools import pairwise
from types import SimpleNamespace

import pytest
from temporalio.client import Client
from temporalio.converter import DataConverter

from sluicegate import Status
from sluicegate.admission.ledger import LEDGER
from sluicegate.admission.limits import InForce
from sluicegate.admission.plans import Plans
from sluicegate.admission.state import STATE
from sluicegate.store.deployment import Deployment
from sluicegate.store.encryption import Encryption
from sluicegate.store.jobs import scan
from sluicegate.store.tasks import read_details, read_shown
from sluicegate.upgrade.earlier import first_old_step, read_events, unpack
from sluicegate.upgrade.states import admission_after, ledger_after
from sluicegate.upgrade.tasks import same_life
from tests.replay import keys
from tests.replay.record import HISTORIES, id_after_reset, load, started

pytestmark = pytest.mark.slow

EARLIER = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])


class Recorded(Deployment):
    """Reads one recorded run, as it was after some of its events."""

    def __init__(self, temporal, history):
        start = started(history)
        super().__init__(temporal, history.workflow_id.partition("/")[0])
        self._history, self.events = history, history.events
        self.run = SimpleNamespace(
            id=history.workflow_id,
            run_id=history.run_id,
            namespace="default",
            workflow_type=start.workflow_type.name,
            task_queue=start.task_queue.name,
            start_time=history.events[0].event_time.ToDatetime(UTC),
            close_time=None,
            raw_description=SimpleNamespace(pending_activities=[]),
            memo_value=self._memo_value,
        )

    def stop_after(self, events):
        self.events, self.run.history_length = self._history.events[:events], events

    def handle(self, run):
        async def fetch_history_events():
            for event in self.events:
                yield event

        return SimpleNamespace(id=run.id, fetch_history_events=fetch_history_events)

    async def _memo_value(self, key, default, type_hint=None):
        memo = dict(started(self._history).memo.fields)
        for event in self.events:
            memo |= event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if key not in memo or not memo[key].data:
            return default
        return (await self.converter(self.run.id).decode([memo[key]], type_hint and [type_hint]))[0]


@pytest.fixture
async def temporal():
    """It never connects."""
    codec = Encryption(keys.VARIABLES[keys.ROTATED], keys.ROTATED)
    converter = dataclasses.replace(DataConverter.default, payload_codec=codec)
    return await Client.connect("127.0.0.1:1", lazy=True, data_converter=converter)


def runs(release, kind):
    return list(load(HISTORIES / release, kind=kind))


async def followed(temporal, release, kind):
    """The events of each run that continued as new, and the start of the next."""
    histories = runs(release, kind)
    following = {started(each).continued_execution_run_id: each for each in histories}
    pairs = []
    for pair in ((each, following.get(each.run_id)) for each in histories):
        if pair[1]:
            first, second = (Recorded(temporal, each) for each in pair)
            events = [await read_events(each, each.run) for each in (first, second)]
            pairs.append((first.run.id, events[0], events[1][:1]))
    assert len(pairs) > 5
    return pairs


def ends_without_result(event):
    ends = ("timed_out", "canceled")
    return any(event.HasField(f"activity_task_{end}_event_attributes") for end in ends)


def counted(spending):
    periods = spending.periods.items()
    return {(name, key): n for name, each in periods for key, n in each.amounts.items() if n}


@EARLIER
async def test_admissions_history_gives_the_state_that_the_release_itself_passed_on(
    temporal, release
):
    def facts(events, now, counts):
        state = STATE.unpack(STATE.pack(admission_after(events, now)))
        return {
            "slots": {g: (h.entry, h.lane, h.job, h.tenant) for g, h in state.holders.items()},
            "reserved": {g: h.charge for g, h in state.holders.items() if h.reserved and counts},
            "grants": state.grants,
            "limits": (
                InForce(state.limits).file,
                {
                    kind: {n: o.limits for n, o in each.items()}
                    for kind, each in state.limits.overrides.items()
                },
            ),
            "budgets": counted(state.spending),
            "unreported": state.loans.spent if counts else None,
            "borrow": (state.loans.version, state.loans.borrow),
            "pause": state.paused and (state.paused.by, state.paused.reason),
            "sends": state.sends.since(0),
        }

    for id, events, next_start in await followed(temporal, release, "SluicegateAdmission"):
        now, counts = next_start[0].time, unpack(next_start[0].args[0])["version"] > 1
        assert facts(events, now, counts) == facts(next_start, now, counts), id


@EARLIER
async def test_the_ledgers_history_gives_the_state_that_the_release_itself_passed_on(
    temporal, release
):
    def facts(events):
        state = LEDGER.unpack(LEDGER.pack(ledger_after(events)))
        plans = Plans(state.plans)
        return {
            "terms": (
                state.file,
                {name: plans.get(name) for name in plans.names},
                state.providers,
                state.handlers,
            ),
            "slots": {tenant: use.held for tenant, use in state.tenants.items()},
            "budgets": (counted(state.budgets.spending), state.budgets.reserved),
            "answered": {provider: last[:2] for provider, last in state.exchanges.items()},
        }

    for id, events, next_start in await followed(temporal, release, "SluicegateLedger"):
        assert facts(events) == facts(next_start), id


@EARLIER
async def test_a_task_keeps_its_job_wherever_its_history_is_cut(temporal, release):
    """Whenever the release showed a job, or had ordered a submit, the next run gets that job."""
    seen = set()
    for history in runs(release, "SluicegateTask"):
        if id_after_reset(history):
            continue
        recorded = Recorded(temporal, history)
        for event, following in pairwise(history.events):
            # A run can be found only between two steps, or in one, and never in its last.
            if not following.HasField("workflow_task_started_event_attributes"):
                continue
            recorded.stop_after(event.event_id)
            if first_old_step(recorded.events) is None:
                continue
            run, where = recorded.run, f"{history.workflow_id} at {event.event_id}"
            events, shown = await read_events(recorded, run), await read_shown(recorded, run)
            job_id, status = shown.job_id, shown.status

            past = same_life(await scan(recorded, run), events, shown, await read_details(run))

            carried, job = past.carried, past.carried.earlier
            seen.add((status, bool(job), bool(carried.resumed), carried.cancelled))
            assert carried.created == pytest.approx(past.shown.created_at.timestamp()), where
            assert carried.cancelled == any(each.kind == "cancel" for each in events), where
            if status in (Status.SUBMITTED, Status.RUNNING):
                assert carried.resumed, where
                assert job_id in (None, job.tracking and job.tracking.job_id), where
            ordered = (events[-1].kind, events[-1].name) == ("order", "sluicegate.submit")
            if ordered and not any(map(ends_without_result, recorded.events)):
                assert carried.resumed, where
                assert job.attempt == events[-1].args[0]["grant"]["id"], where
                assert carried.idempotency_key == job.call.idempotency_key, where
    assert {
        (Status.PENDING_SUBMIT, False, False, False),
        (Status.PENDING_SUBMIT, False, False, True),
        (Status.PENDING_SUBMIT, True, False, False),
        (Status.RUNNING, True, True, False),
        (Status.RUNNING, True, True, True),
    } <= seen
