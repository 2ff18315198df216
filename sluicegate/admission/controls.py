"""The controls: the fields of a state that people set at run time, which no file gives again."""

from typing import Any

from sluicegate.admission.ledger import LEDGER, LedgerState
from sluicegate.admission.state import STATE, AdmissionState

_FIELDS = {
    AdmissionState: (
        "paused",
        "rate_override",
        "rate_replaces",
        "account_overrides",
        "budget_overrides",
        "budget_replaces",
    ),
    LedgerState: ("layers",),
}


def controls_of(state: AdmissionState | LedgerState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in _FIELDS[type(state)]}


def pack_controls(state: AdmissionState | LedgerState) -> bytes:
    """Packed as a state that has nothing else, so that it is read as any stored state is."""
    if isinstance(state, LedgerState):
        return LEDGER.pack(LedgerState(**controls_of(state)))
    return STATE.pack(AdmissionState(state.provider, "", **controls_of(state)))
