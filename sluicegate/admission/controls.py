"""The controls: what people have set at run time, which no file gives again."""

from sluicegate.admission.ledger import LEDGER, LedgerState
from sluicegate.admission.limits import LimitsState
from sluicegate.admission.state import STATE, AdmissionState


def pack_controls(state: AdmissionState | LedgerState) -> bytes:
    """Packed as a state that has nothing else, so that it is read as any stored state is."""
    if isinstance(state, LedgerState):
        return LEDGER.pack(LedgerState(plans=state.plans))
    limits = LimitsState(overrides=state.limits.overrides)
    return STATE.pack(AdmissionState(state.provider, "", limits=limits, paused=state.paused))


def take_controls(state: AdmissionState | LedgerState, copy: AdmissionState | LedgerState) -> None:
    if isinstance(state, LedgerState) and isinstance(copy, LedgerState):
        state.plans = copy.plans
    elif isinstance(state, AdmissionState) and isinstance(copy, AdmissionState):
        state.paused, state.limits.overrides = copy.paused, copy.limits.overrides
