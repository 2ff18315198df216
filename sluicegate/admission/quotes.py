"""The providers' messages that admission keeps for `status` and `why`. One may quote a task."""

from copy import deepcopy

from sluicegate.admission.breaker import Stop
from sluicegate.admission.retry_pace import Failures
from sluicegate.admission.state import AdmissionState

_ERASED = "the message was erased along with a task"


def has_quotes(state: AdmissionState) -> bool:
    quotes = {*(each.reason for each in _with_reasons(state)), *state.symptoms.problems.values()}
    return bool(quotes - {"", _ERASED})


def without_quotes(state: AdmissionState) -> AdmissionState:
    """Every stop stays in force, since no decision depends on its message."""
    state = deepcopy(state)
    for each in _with_reasons(state):
        each.reason = each.reason and _ERASED
    state.symptoms.problems = dict.fromkeys(state.symptoms.problems, _ERASED)
    return state


def _with_reasons(state: AdmissionState) -> list[Stop | Failures]:
    breaker, paced = state.stops.active.values(), state.retry_pace.handlers.values()
    return [*breaker, *state.symptoms.stops, *paced]
