"""Putting operators' orders and tenants' terms into words, for the log of changes."""

from collections.abc import Iterable

from sluicegate.admission.messages import Control, Pause, Resume, SetLimits
from sluicegate.admission.provider import Admission
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.reports import STILL_PAUSED, Change
from sluicegate.model.units import format_duration, utc

_FILES_VALUE = "as in the file"


def asked_for(provider: str, order: Control, now: float) -> Change:
    """What an order says by itself. Only admission knows what it replaces."""
    change = Change(at=utc(now), by=order.by, action="resume", provider=provider, after="open")
    change.pending = True
    match order:
        case Pause(_, reason, seconds):
            change.action, change.reason = "pause", reason[:1000]
            change.after = "paused" + (f" for {format_duration(seconds)}" if seconds else "")
        case Resume(reason=reason):
            change.reason = reason[:1000]
        case SetLimits(kind, account, limits):
            change.action, change.account = kind, account or None
            change.after = _FILES_VALUE if limits is None else _listed(limits)
    return change


def carry_out(admission: Admission, order: Control, now: float) -> Change:
    """Apply an order, and return it with the values in force before and after."""
    change = asked_for(admission.state.provider, order, now)
    change.before, change.pending = _in_force(admission, order, now), False
    if isinstance(order, Pause) and admission.outlasts(order, now):
        change.after = STILL_PAUSED
    admission.receive(order, now)
    if isinstance(order, Pause):
        paused = admission.state.pause(now)
        change.until = utc(paused.until) if paused and paused.until else None
    elif not isinstance(order, Resume):
        change.after = _in_force(admission, order, now)
    return change


def tenant_term(terms: TenantTerms, name: str) -> str:
    value = getattr(terms, name)
    if name in ("quota", "budget"):
        return _listed(value or ()) if name == "budget" else _count(value)
    return "default" if value is None else f"{value:g}" if name == "weight" else str(value)


def _in_force(admission: Admission, order: Control, now: float) -> str:
    if isinstance(order, SetLimits):
        return _listed(admission.limits.limits(order.account, order.of))
    return "paused" if admission.state.pause(now) else "open"


def _listed(rules: Iterable[object]) -> str:
    return ", ".join(map(str, rules)) or "no limit"


def _count(limit: int | None) -> str:
    return "no limit" if limit is None else str(limit)
