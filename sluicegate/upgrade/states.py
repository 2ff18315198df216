"""Today's state of admission and of the ledger, from the last run of an earlier format.

A run's input is the state that it began with. Its history has each message that came since, and
each decision that left it. Applying both gives the present state without deciding anything again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter

from sluicegate.admission.breaker import TRIP_AFTER, Cause, Reach, Stop
from sluicegate.admission.cost import add_dated, purchase
from sluicegate.admission.journal import Backfill, Batch, Estimate, Unwritten
from sluicegate.admission.ledger import LEDGER, Ledger, LedgerState
from sluicegate.admission.limits import Override
from sluicegate.admission.messages import Borrow, Discard, Grant, Message, Settle
from sluicegate.admission.plans import grouped
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import STATE, AdmissionState, Holder
from sluicegate.admission.terms import Layers
from sluicegate.model.limits import lay_over
from sluicegate.model.periods import quarter_of
from sluicegate.store.controls import Note
from sluicegate.store.names import FORMAT, digest
from sluicegate.upgrade.earlier import Event, unpack
from sluicegate.workflows.admission import messages_in
from sluicegate.workflows.ledger import apply_order

_UNNAMED_FILE = "unknown"
"""Format 1 gave a worker's file no digest."""
_OF_THE_LINE = ("backlog", "turns", "full", "parked", "claiming_since", "recall", "unacknowledged")
"""The line is not carried over. Each task asks again with its place, once it is restarted."""

_ADMISSION, _LEDGER = TypeAdapter(AdmissionState), TypeAdapter(LedgerState)
_LAYERS = TypeAdapter(dict[str, Layers])
_GRANT, _BORROW = TypeAdapter(Grant), TypeAdapter(Borrow)


def admission_after(events: Sequence[Event], now: float) -> AdmissionState:
    old = unpack(events[0].args[0])
    admission = Admission(state := _admission_state(old))
    carried, seen = state.grants, set[str]()
    loans, pages = state.loans, _pages_of(old)
    tenants = {*loans.changed, *loans.credit, *loans.lent, *admission.loans.using}
    tenants |= {queue["lane"][0] for queue in old["backlog"]["queues"]}
    tenants.update(loans.borrow.tenants if loans.borrow else ())
    for event in events[1:]:
        for message in _messages(event):
            admission.receive(message, event.time)
        for grant in _grants(event):
            if (number := int(grant.id.rpartition("-")[2])) > carried and grant.id not in seen:
                seen.add(grant.id)
                holder = Holder.new(number, grant.entry, grant.term)
                holder.account, state.grants = grant.account, max(state.grants, number)
                admission.holders.add(grant.id, holder)
        match event:
            case Event("order", "sluicegate.borrow", [order]) if order["version"] > loans.version:
                loans.borrow = borrow = _BORROW.validate_python(order)
                loans.version = borrow.version
                tenants.update(borrow.tenants)
                _mark_as_reported(admission, borrow)
            case Event("result", "sluicegate.borrow"):
                loans.borrow = None
            case Event("result", "sluicegate.rewrite", [result]):
                pages |= {stub[1] for _, stub in result["stubs"]}
    # No old worker is left to report, so each open grant counts as sent.
    for id in list(admission.holders.unsettled):
        admission.receive(Settle(id, sent=True), now)
    # What was borrowed and not used goes back with the next request to the ledger.
    admission.loans.return_credit()
    loans.changed = dict.fromkeys(sorted({*tenants, *loans.changed, *loans.spent} - {""}))
    state.unacknowledged = {n: Discard(page) for n, page in enumerate(sorted(pages - {""}), 1)}
    state.notices = len(state.unacknowledged)
    if old["version"] == 1:  # Its jobs report no usage, so no correction is to come.
        state.uncorrected.clear()
    _keep_rate(admission)
    _begin_journal(state, now)
    return admission.dump()


def _begin_journal(state: AdmissionState, now: float) -> None:
    """Enter the purchases that are still open. The rest come from the records of tasks."""
    journal = state.journal = Unwritten(Batch(state.epoch, grants={state.epoch: state.grants}))
    held = {grant: holder for grant, holder in state.holders.items() if holder.quarter}
    for grant, holder in held.items():
        journal.enter(grant, Estimate(holder.charge, holder.reserved))
        journal.spend(holder.charge, {} if holder.reserved else holder.cost)
    for grant, charge in state.uncorrected.items():
        journal.enter(grant, Estimate(charge, reserved=False))
    entered = [*held, *(digest(holder.entry.ticket.task) for holder in held.values())]
    estimates = dict(state.uncorrected)
    journal.gathering.backfill = Backfill(state.epoch, state.grants, now, entered, estimates)
    # The counts that the run had are the best there are, since they reach back past retention.
    state.spending.due.clear()


def ledger_after(events: Sequence[Event]) -> LedgerState:
    ledger = Ledger(_ledger_state(unpack(events[0].args[0])))
    for event in events[1:]:
        match event:
            case Event("message", "lend", [borrow]):
                ledger.lend(_BORROW.validate_python(borrow))
            case Event("message", name, args):
                apply_order(ledger, name, _arguments(name, args))
                # Its counts are the best there are, since they reach back past retention.
                ledger.state.budgets.spending.due.clear()
    # Room that was set aside for a provider stays so until that provider borrows again.
    state = ledger.dump()
    offers = [(p, t) for t, use in state.tenants.items() for p in {*use.held, *use.offered}]
    state.unacknowledged, state.offers = dict(enumerate(sorted(offers), 1)), len(offers)
    return state


def controls_after(events: Sequence[Event]) -> tuple[bytes, float, list[Note]]:
    """The input for a copy of the controls: what its owner saved, when, and the notes since."""
    saved, saved_at, packed = events[0].args
    notes = [Note(*note) for note in unpack(packed)]
    for event in events[1:]:
        match event:
            case Event("message", "save", [controls, at]) if at >= saved_at:
                saved, saved_at, notes = controls, at, []
            case Event("message", "note", [name, argument], time):
                notes.append(Note(name, [argument], time))
    if saved and "provider" in (old := unpack(saved)):
        saved = STATE.pack(_admission_state(old))
    elif saved:
        saved = LEDGER.pack(_ledger_state(old))
    return saved, saved_at, [n._replace(args=_arguments(n.name, n.args)) for n in notes]


def _admission_state(old: dict[str, Any]) -> AdmissionState:
    kept = {name: value for name, value in old.items() if name not in _OF_THE_LINE}
    files = old.get("files") or {_UNNAMED_FILE: old["limits"]}
    limits = {
        "files": {d: _settings(file) for d, file in files.items()},
        "overrides": _overrides(old),
    }
    state = _ADMISSION.validate_python(kept | {"version": FORMAT, "limits": limits, "stops": []})
    state.stops = list(_stops(old))
    state.paces[""].last_start = old["last_start"]
    if old["version"] == 1:  # It counted no usage, so its jobs have reserved nothing yet.
        for holder in state.holders.values():
            if holder.job and holder.tenant == holder.lane.borrows and purchase(holder.entry):
                holder.quarter, holder.reserved = quarter_of(holder.term.not_before), True
    return state


def _slots(count: int | None) -> list[Any] | None:
    return None if count is None else [[count]]


def _settings(file: dict[str, Any]) -> dict[str, Any]:
    """Each kind of limit used to have fields of its own."""
    accounts = {name: _slots(count) for name, count in file.get("accounts", {}).items()}
    kinds = {
        "concurrency": {"": _slots(file.get("concurrency"))} | accounts,
        "rate": {"": file.get("rate") or None} | file.get("account_rates", {}),
        "budget": {"": file.get("budget") or None} | file.get("account_budgets", {}),
    }
    limits = {k: {n: v for n, v in owners.items() if v is not None} for k, owners in kinds.items()}
    return file | {"limits": limits}


def _overrides(old: dict[str, Any]) -> dict[str, dict[str, Any]]:
    rate = old["rate_override"]
    return {
        "concurrency": {name: [_slots(n), False] for name, n in old["account_overrides"].items()},
        "rate": {} if rate is None else {"": [rate, not rate]},
        "budget": {name: [each, True] for name, each in old.get("budget_overrides", {}).items()},
    }


def _stops(old: dict[str, Any]) -> Iterator[Stop]:
    """Each held back its whole scope. No probe is out, since no old worker is left."""
    causes = []
    for stop in old["stops"]["active"].values():
        refused = Cause.KEY_REFUSED if stop["scope"] == "account" else Cause.DOWN
        causes.append((refused if stop["breaker"] else Cause.THROTTLED, stop))
    for held in old.get("symptoms", {}).get("held", {}).values():
        causes.append(
            (Cause.JOBS_MISSING if held["missing"] else Cause.POLLS_REFUSED, held["stop"])
        )
    for cause, stop in causes:
        reach = Reach(cause, stop["scope"], stop["name"], None, False)
        kept = {name: stop[name] for name in ("reason", "wait", "until", "last_grant")}
        yield Stop(reach, stop["until"], [""] * TRIP_AFTER, [("", "")] * 2, **kept)


def _ledger_state(old: dict[str, Any]) -> LedgerState:
    # Format 1 has one layer of terms, which counts as the plan.
    stacks = old.get("layers") or [[terms] for terms in old["overrides"].values()]
    layers = {tenant: stack[:2] for tenant, stack in zip(old["overrides"], stacks, strict=True)}
    plans = grouped(_LAYERS.validate_python(layers))
    files = old.get("files") or {_UNNAMED_FILE: old["file"]}
    return _LEDGER.validate_python(old | {"version": FORMAT, "files": files, "plans": plans})


def _pages_of(old: dict[str, Any]) -> set[str]:
    """The pages of the backlog, and those that were about to be discarded."""
    stubs = (stub for queue in old["backlog"]["queues"] for stub in queue["stubs"])
    notices = old["unacknowledged"].values()
    return {stub[1] for stub in stubs} | {n["page"] for n in notices if n["kind"] == "discard"}


def _messages(event: Event) -> Iterator[Message]:
    match event:
        case Event("message", "pause" | "resume" as name, args):
            yield from messages_in(name, args)
        case Event("message", "receive" | "observe" | "exchange", [list(batch), *_]) | Event(
            "result", "sluicegate.notify", [list(batch)]
        ):
            tables = (each for each in batch if isinstance(each, dict))
            kept = (each for each in tables if each.get("kind") not in ("ask", "withdraw"))
            yield from messages_in("receive", [[new for old in kept for new in _converted(old)]])


def _converted(message: dict[str, Any]) -> list[dict[str, Any]]:
    """An order for a rate or a budget used to take the place of the one before."""
    order = {"account": ""} | message | {"kind": "set_limits"}
    match message:
        case {"kind": "set_rate", "rate": rate}:
            return [order | {"of": "rate", "limits": limits} for limits in (None, rate)]
        case {"kind": "set_budget", "budget": budget}:
            return [order | {"of": "budget", "limits": budget, "replace": True}]
        case {"kind": "set_account", "concurrency": count}:
            return [order | {"of": "concurrency", "limits": _slots(count)}]
        case {"kind": "configure", "limits": dict(file)}:
            return [{"digest": _UNNAMED_FILE, "settings": _settings(file)} | message]
    return [message]


def _keep_rate(admission: Admission) -> None:
    """An override used to replace all of the file's windows in the units that it named."""
    overrides = admission.state.limits.overrides["rate"]
    if (override := overrides.get("")) and override.limits:
        file = admission.limits.file.limits.get("rate", {}).get("", ())
        units = {window.unit for window in override.limits}
        rate = (*override.limits, *(window for window in file if window.unit not in units))
        if rate != lay_over(override.limits, file):
            overrides[""] = Override(rate, True, override.by)


def _grants(event: Event) -> Iterator[Grant]:
    notices = []
    match event:
        case Event("order", "sluicegate.notify", [list(sent)]):
            notices = sent
        case Event("reply", _, [{"grants": answers} as reply]):
            notices = answers + reply.get("to_pass_on", [])
    return (_GRANT.validate_python(each) for each in notices if each["kind"] == "grant")


def _mark_as_reported(admission: Admission, borrow: Borrow) -> None:
    spent = admission.state.loans.spent
    for tenant, want in borrow.tenants.items():
        if not want.quarter:  # The ledger heard of slots alone then, and counted nothing.
            spent.pop(tenant, None)
        for quarter, amounts in (want.spent or {}).items():
            add_dated(spent, tenant, quarter, amounts, -1)


def _arguments(name: str, args: list[Any]) -> list[Any]:
    match name, args:
        case "configure", [dict(settings)]:
            return [{"digest": _UNNAMED_FILE} | settings]
        case "receive", [list(batch)]:
            return [[new for old in batch for new in _converted(old)]]
        case "set_tenants", [dict(changes)]:
            removed = changes.get("removed", {})
            tenants = {
                tenant: values | dict.fromkeys(removed.get(tenant, ()))
                for tenant, values in changes["tenants"].items()
            }
            return [changes | {"tenants": tenants}]
    return args
