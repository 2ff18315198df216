"""`sluicegate`, but a job's recorded start lies as far back as its task's metadata `age` says."""

import runpy
from typing import Any

from sluicegate.activities.calls import Calls
from sluicegate.store.job_record import Call, Tracking

_tracking = Calls.tracking


def _aged(calls: Calls, answer: Any, call: Call, *rest: Any) -> Tracking:
    tracking = _tracking(calls, answer, call, *rest)
    tracking.submitted -= call.metadata.get("age", 0)
    return tracking


if __name__ == "__main__":
    Calls.tracking = _aged  # type: ignore[method-assign, assignment]
    runpy.run_module("sluicegate", run_name="__main__")
