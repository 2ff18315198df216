"""The providers' messages that admission keeps for `status` and `why`. One may quote a task."""

from copy import deepcopy

from sluicegate.admission.state import AdmissionState

_ERASED = "the message was erased along with a task"


def has_quotes(state: AdmissionState) -> bool:
    problems = state.health.problems.values()
    quotes = {*(each.reason for each in state.stops), *(each.reason for each in problems)}
    return bool(quotes - {"", _ERASED})


def without_quotes(state: AdmissionState) -> AdmissionState:
    """Every stop stays in force, since no decision depends on its message."""
    state = deepcopy(state)
    for each in state.stops:
        each.reason = each.reason and _ERASED
    problems = state.health.problems
    problems |= {grant: each._replace(reason=_ERASED) for grant, each in problems.items()}
    return state
