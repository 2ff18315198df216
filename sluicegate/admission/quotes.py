"""The providers' messages that admission keeps for `status` and `why`. One may quote a task."""

from copy import deepcopy

from sluicegate.admission.state import AdmissionState

_ERASED = "the message was erased along with a task"


def has_quotes(state: AdmissionState) -> bool:
    quotes = {*(each.reason for each in state.stops), *(why for _, why in state.problems.values())}
    return bool(quotes - {"", _ERASED})


def without_quotes(state: AdmissionState) -> AdmissionState:
    """Every stop stays in force, since no decision depends on its message."""
    state = deepcopy(state)
    for each in state.stops:
        each.reason = each.reason and _ERASED
    state.problems = {grant: (task, _ERASED) for grant, (task, _) in state.problems.items()}
    return state
