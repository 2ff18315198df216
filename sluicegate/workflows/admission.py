"""A provider's admission workflow: handlers record messages, and one loop decides."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from pydantic import TypeAdapter, ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError

from sluicegate.activities.delivery import Delivery
from sluicegate.activities.journal import JournalActivities
from sluicegate.activities.recall import Recaller
from sluicegate.admission.bundles import Sizing
from sluicegate.admission.changes import carry_out
from sluicegate.admission.closures import Closures, closures, is_closed
from sluicegate.admission.controls import pack_controls
from sluicegate.admission.explain import Standing, standing
from sluicegate.admission.journal import BATCH, SNAPSHOT, Batch
from sluicegate.admission.messages import (
    Ask,
    Borrow,
    Control,
    Dated,
    Entry,
    Grant,
    Lane,
    Message,
    Need,
    Notice,
    Pause,
    Recall,
    Resume,
)
from sluicegate.admission.pages import Rewrite
from sluicegate.admission.provider import Admission
from sluicegate.admission.quotes import without_quotes
from sluicegate.admission.state import HOLDERS, STATE, Filing
from sluicegate.admission.status import provider_status, shown_stops
from sluicegate.model.logs import log
from sluicegate.model.markdown import code
from sluicegate.model.reports import ProviderStatus
from sluicegate.store.changes import Entries
from sluicegate.store.controls import Note
from sluicegate.store.holders import TICKETS
from sluicegate.store.names import ADMISSION_WORKFLOW
from sluicegate.store.singletons import Exchanged, Renewed
from sluicegate.workflows.boundary import Boundary
from sluicegate.workflows.common import UNTIL_DONE, history_is_long
from sluicegate.workflows.singleton import SingletonRun, admission_summary, fail_if_reset

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Message)
_NOTICES_AT_ONCE = 200
_LEDGER_PATIENCE = timedelta(seconds=2)
"""How long an unanswered loan may hold up tasks without a tenant, and replies to `exchange`."""
_MOST_WAITING_REPLIES = 5
"""Temporal allows ten updates in flight, and `renew` needs some of them."""


@dataclass(eq=False)
class _Reply:
    """The reply to an `exchange`, while it is being put together."""

    unanswered: set[Entry]
    awaited_until: float
    """After this its worker may have stopped listening, so it is given nothing to pass on."""
    grants: dict[str, Grant] = field(default_factory=dict)
    to_pass_on: list[Grant] = field(default_factory=list)
    ready: bool = False


@workflow.defn(name=ADMISSION_WORKFLOW)
class AdmissionWorkflow:
    @workflow.init
    def __init__(self, state: bytes) -> None:
        self._admission = Admission(STATE.unpack(state))
        self._run = SingletonRun(lambda: pack_controls(self._admission.state))
        self._boundary = Boundary()
        self._replies: list[_Reply] = []
        # What this run has set off. The next one sends again whatever is still unanswered.
        self._notified = 0
        self._ordered: dict[type, object] = {}
        self._alarms: list[float] = []
        self._unlogged: Entries = {}
        self._logging = False
        self._forget = False

    @workflow.run
    async def run(self, state: bytes) -> None:
        fail_if_reset()
        while not self._run_is_over(state):
            self._run.begin_pass(self._admission.state.limits.files)
            self._admission.decide(workflow.time())
            self._fill_replies()
            self._act()
            self._boundary.mark()
            workflow.set_current_details(self._details())
            await self._run.wait()
            fail_if_reset()
        # All in this workflow task: a signal that came meanwhile would make Temporal refuse it.
        if self._replies:
            for reply in self._replies:
                reply.ready = True
            await workflow.wait_condition(workflow.all_handlers_finished)
        self._run.continue_as_new(self.snapshot())

    # Signals take any arguments, since one too many would fail every later workflow task.

    @workflow.signal
    def receive(self, *args: Any) -> None:
        self._hear("receive", args)

    @workflow.signal(description="Start no submit until `resume`. It may be given a reason.")
    def pause(self, *args: Any) -> None:
        self._hear("pause", args)

    @workflow.signal(description="End a pause, and reopen what the circuit breaker has stopped.")
    def resume(self, *args: Any) -> None:
        self._hear("resume", args)

    @workflow.signal(description="Continue as new now.")
    def end_run(self, *_: Any) -> None:
        self._run.end_run = True
        self._run.wake()

    @workflow.signal(description="Continue as new now, without providers' messages.")
    def forget(self, *_: Any) -> None:
        self._forget = True
        self.end_run()

    # Only a run that was reset ends without replying, and the sender then tries again.
    @workflow.update(unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON)
    async def exchange(self, batch: list[Any], awaited_until: float = 0) -> Exchanged:
        """Take a batch as `receive` does, and reply with the grants that can be made at once."""
        self._boundary.note_command()
        messages = self._hear("receive", [batch])
        reply = _Reply({each.entry for each in messages if isinstance(each, Ask)}, awaited_until)
        self._replies.append(reply)
        await workflow.wait_condition(lambda: reply.ready)
        return Exchanged(
            now=workflow.time(),
            slack=self._admission.slack(workflow.time()),
            awaits_polls=self._admission.breaker.awaits_polls,
            grants=list(reply.grants.values()),
            to_pass_on=reply.to_pass_on,
            waiting=self._admission.backlog.total,
        )

    @exchange.validator
    def _check_exchange(self, batch: list[Any], awaited_until: float = 0) -> None:
        self._run.refuse_if_ended()

    @workflow.update
    def renew(self, grants: list[str]) -> Renewed:
        now = workflow.time()
        self._run.wake()
        self._boundary.note_command()
        terms = {grant: self._admission.renew(grant, now) for grant in grants}
        later = [grant for grant in grants if self._admission.waits_for_token(grant, now)]
        slack, awaits_polls = self._admission.slack(now), self._admission.breaker.awaits_polls
        return Renewed(now=now, slack=slack, awaits_polls=awaits_polls, terms=terms, later=later)

    @renew.validator
    def _check_renewal(self, grants: list[str]) -> None:
        self._run.refuse_if_ended()
        fail_if_reset()

    @workflow.query(description="Limits, use, backlog and pause.")
    def status(self, now: float | None = None) -> ProviderStatus:
        return provider_status(self._admission, _query_time(now))

    @workflow.query
    def standing(self, entry: Entry, now: float) -> Standing:
        return standing(self._admission, entry, _query_time(now))

    @workflow.query
    def closures(self, handlers: list[str], now: float) -> Closures:
        return closures(self._admission, handlers, _query_time(now))

    @workflow.query
    def is_closed(self, lane: Lane, now: float, cost: str = "") -> bool:
        return is_closed(self._admission, lane, _query_time(now), cost)

    @workflow.query
    def sizing(self, calls: list[tuple[Lane, str]], prefix: str, now: float) -> Sizing:
        return self._admission.sizing(calls, prefix, _query_time(now))

    @workflow.query
    def quiet_in(self) -> float:
        return self._admission.quiet_in(workflow.time())

    @workflow.query
    def holders(self) -> bytes:
        return HOLDERS.pack(self._admission.state.holders)

    @workflow.query
    def borrowed(self) -> tuple[dict[str, int], dict[str, Dated]]:
        return self._admission.borrowed()

    @workflow.query
    def unwritten(self) -> bytes:
        return SNAPSHOT.pack(self._admission.unwritten())

    def snapshot(self) -> bytes:
        state = self._admission.dump()
        return STATE.pack(without_quotes(state) if self._forget else state)

    @staticmethod
    def catch_up(state: bytes, unread: Iterable[Note]) -> bytes:
        """The state after signals that a terminated run never got to."""
        admission = Admission(STATE.unpack(state))
        for signal in unread:
            for message in messages_in(signal.name, signal.args):
                admission.receive(message, signal.time)
        return STATE.pack(admission.dump())

    def _run_is_over(self, carried: bytes) -> bool:
        # A run ends best between activities: a result that came meanwhile would spoil the attempt.
        admission, state = self._admission, self._admission.state
        busy = (
            state.unacknowledged
            or state.spending.recount
            or any(order for order, _ in self._orders())
        )
        due = self._run.end_run or history_is_long(carried, times=1.5 if busy else 1)
        # Entries for the log are in no state, so the run waits a while for them to be written.
        logged = not self._unlogged or history_is_long(carried, times=3)
        return due and logged and admission.fits_payload

    def _hear(self, signal: str, args: Sequence[Any]) -> list[Message]:
        messages = list(messages_in(signal, args))
        for message in messages:
            if isinstance(message, Control):
                id = message.id or workflow.uuid4().hex
                change = carry_out(self._admission, message, workflow.time())
                self._unlogged.setdefault(id, change)
                self._run.controls_changed = True
            else:
                self._admission.receive(message, workflow.time())
        self._run.wake()
        return messages

    def _fill_replies(self) -> None:
        """Move new grants into the replies that wait for them, so that no signal repeats them."""
        if not self._replies:
            return
        admission = self._admission
        asked_in = {entry: reply for reply in self._replies for entry in reply.unanswered}
        for number, notice in self._unsent_notices():
            if isinstance(notice, Grant) and (reply := asked_in.get(notice.entry)):
                reply.grants[notice.id] = notice
                reply.unanswered.discard(notice.entry)
                admission.acknowledge([number])
        unanswered = any(reply.unanswered for reply in self._replies)
        soon = admission.awaiting_loan() if unanswered else []
        waiting = [reply for reply in self._replies if not reply.unanswered.isdisjoint(soon)]
        del waiting[_MOST_WAITING_REPLIES:]
        for reply in self._replies:
            reply.ready = reply not in waiting
        if heard := [r for r in self._replies if r.ready and workflow.time() < r.awaited_until]:
            self._pass_on(heard[-1])
        self._replies = waiting

    def _pass_on(self, reply: _Reply) -> None:
        """Have a worker signal the other new grants. An activity would take four more writes.

        The audit asks again for one that is lost on the way, but only if it is for a submit.
        """
        for number, notice in self._unsent_notices()[:_NOTICES_AT_ONCE]:
            if isinstance(notice, Grant) and notice.entry.lane.need is not Need.TRACK:
                reply.to_pass_on.append(notice)
                self._admission.acknowledge([number])

    def _unsent_notices(self) -> list[tuple[int, Notice]]:
        notices = self._admission.state.unacknowledged.items()
        return [(number, notice) for number, notice in notices if number > self._notified]

    def _act(self) -> None:
        admission, state = self._admission, self._admission.state
        fresh = iter(self._unsent_notices())
        while notices := dict(islice(fresh, _NOTICES_AT_ONCE)):
            self._spawn(self._notify(notices))
        self._notified = state.notices
        for order, perform in self._orders():
            if order and order is not self._ordered.get(type(order)):
                self._ordered[type(order)] = order
                self._spawn(perform(order))
        if self._run.recount(state.spending.recount, admission.recounted):
            self._boundary.note_command()
        if self._unlogged and not self._logging:
            self._logging = True
            self._spawn(self._log(dict(islice(self._unlogged.items(), _NOTICES_AT_ONCE))))
        if (wake := admission.wake_at) and all(wake < alarm - 0.05 for alarm in self._alarms):
            self._alarms.append(wake)
            self._spawn(self._sleep_until(wake))

    def _orders(self) -> list[tuple[object, Callable[[Any], Coroutine[Any, Any, None]]]]:
        """What admission has one of in flight at a time, and what carries each out."""
        state = self._admission.state
        return [
            (state.loans.borrow, self._ask_ledger),
            (self._admission.backlog.rewrite, self._rewrite_page),
            (state.filing, self._file_tickets),
            (state.recall, self._recall_tasks),
            (state.journal.writing, self._write_journal),
        ]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._run.wake()
            if not task.cancelled():
                task.result()  # a bug here must fail the workflow task, not pass unseen

        self._boundary.note_command()
        asyncio.create_task(work).add_done_callback(done)

    async def _notify(self, notices: dict[int, Notice]) -> None:
        kinds = ", ".join(sorted({notice.kind for notice in notices.values()}))
        returned = await workflow.execute_activity_method(
            Delivery.notify,
            list(notices.values()),
            summary=f"Deliver {len(notices)}: {kinds}",
            **UNTIL_DONE,
        )
        self._admission.acknowledge(notices)
        self.receive(returned)

    async def _ask_ledger(self, borrow: Borrow) -> None:
        ask = partial(
            workflow.execute_activity_method,
            Delivery.borrow,
            borrow,
            summary="Check tenants' quotas and budgets",
            **UNTIL_DONE,
        )
        try:
            loans = await ask(schedule_to_close_timeout=_LEDGER_PATIENCE)
        except ActivityError:
            self._admission.ledger_is_late()
            self._run.wake()
            loans = await ask()
        self._admission.lent(borrow.version, loans)

    async def _rewrite_page(self, order: Rewrite) -> None:
        result = await workflow.execute_activity_method(
            Delivery.rewrite, order, summary="Rewrite a page of the backlog", **UNTIL_DONE
        )
        self._admission.rewritten(result)

    async def _file_tickets(self, order: Filing) -> None:
        tickets = TICKETS.pack(self._admission.holders.to_file(order))
        await workflow.execute_activity_method(
            Delivery.file, args=[order.page, tickets], summary="File running tasks", **UNTIL_DONE
        )
        self._admission.filed(order.page)

    async def _recall_tasks(self, order: Recall) -> None:
        result = await workflow.execute_activity_method(
            Recaller.recall,
            order,
            summary="Find waiting tasks that are in no line",
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=UNTIL_DONE["retry_policy"],
        )
        self._admission.recalled(order, result)

    async def _write_journal(self, batch: Batch) -> None:
        await workflow.execute_activity_method(
            JournalActivities.write, BATCH.pack(batch), summary="Add to the journal", **UNTIL_DONE
        )
        self._admission.written(batch.number)

    async def _log(self, entries: Entries) -> None:
        await workflow.execute_activity_method(
            Delivery.log_changes, entries, summary="Add to the log of changes", **UNTIL_DONE
        )
        for id in entries:
            del self._unlogged[id]
        self._logging = False

    async def _sleep_until(self, wake: float) -> None:
        await workflow.sleep(max(wake - workflow.time(), 0.001), summary="Until more may fit")
        self._alarms.remove(wake)

    def _details(self) -> str:
        admission, state = self._admission, self._admission.state
        limits, running, now = admission.limits, admission.meters.running, workflow.time()
        cap = limits.slots("")
        lines = [
            f"Rate: {', '.join(map(str, limits.limits('', 'rate'))) or 'no limit'}",
            f"Running jobs: {running('')}{'' if cap is None else f' of {cap}'}",
            f"Waiting tasks: {admission.backlog.total}",
        ]
        if budgets := limits.limits("", "budget"):
            lines.append(f"Budget: {', '.join(map(str, budgets))}")
        for account in admission.meters.busy_accounts()[:10]:
            if (slots := limits.slots(account)) is not None:
                lines.append(f"Account {code(account)}: {running(account)} of {slots}")
        for _, stop in shown_stops(admission, now)[:10]:
            lines.append(f"Holding back {stop.scope} {code(stop.name)}: {code(stop.reason, 200)}")
        headline = "Admitting tasks. The signal `pause` stops that."
        if paused := state.pause(now):
            why = f" for {code(paused.reason, 200)}" if paused.reason else ""
            headline = f"**Paused** by {code(paused.by)}{why}. The signal `resume` ends the pause."
        facts = "\n".join(f"- {line}" for line in lines)
        return f"**{admission_summary(state.provider)}**\n\n{headline}\n\n{facts}"


def messages_in(signal: str, args: Sequence[Any]) -> Iterator[Message]:
    """The messages in a signal, which may hold anything."""
    match signal, args:
        case "pause", _:
            yield Pause(reason=" ".join(str(arg) for arg in args if arg is not None))
        case "resume", _:
            yield Resume()
        case "receive", [list(batch), *_]:
            for raw in batch:
                try:
                    yield _MESSAGE.validate_python(raw)
                except ValidationError:
                    log.warning("admission dropped a malformed message: %.200r", raw)


def _query_time(callers: float | None) -> float:
    """A workflow's time stands still between its tasks, so reports borrow the caller's."""
    return max(workflow.time(), callers or 0)
