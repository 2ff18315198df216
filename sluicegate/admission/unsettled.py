"""The bound on submits that have no outcome yet. Without it a breaker would trip too late."""

import math
from collections.abc import Sequence

from sluicegate.admission.state import AdmissionState
from sluicegate.model.units import Window

_SPARE = 50
_PERIOD = 10.0


def most_unsettled(state: AdmissionState, rate: Sequence[Window], now: float) -> int:
    """Twice what the provider has lately been answering at once never holds a healthy one back."""
    per_second = min((int(w.limit) / max(w.seconds, 1) for w in rate), default=0)
    return _SPARE + int(min(per_second, 100) + 2 * _answering(state, now))


def note_answer(state: AdmissionState, seconds: float, now: float) -> None:
    """Add an answer that took `seconds` to the moving average of submits being answered."""
    state.answering = _answering(state, now) + seconds / _PERIOD, now


def _answering(state: AdmissionState, now: float) -> float:
    average, at = state.answering
    return average * math.exp(min(0, at - now) / _PERIOD)
