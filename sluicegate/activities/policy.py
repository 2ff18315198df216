"""Asking the application's policy whether a task may go. It can only hold a task back."""

import asyncio

from temporalio import activity

from sluicegate.activities.calls import Calls
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.journal import task_key
from sluicegate.admission.messages import Observed, Symptom
from sluicegate.handlers.loading import load_function
from sluicegate.handlers.policy import Reject, Wait
from sluicegate.handlers.renewal import call_hook
from sluicegate.model.backoff import backoff
from sluicegate.model.records import ErrorCode, TaskError
from sluicegate.model.units import parse_duration
from sluicegate.store.job_record import Ruling
from sluicegate.store.shapes import PolicyOrder

POLICY_TIMEOUT = 30.0

_SHORTEST_WAIT = 1.0
_FAILED = "the policy failed; the worker's log says why"
"""A tenant may read the record, and the error may quote the application's own data."""


class Policy:
    def __init__(self, calls: Calls, outbox: Outbox) -> None:
        config = calls.catalog.config
        self._calls = calls
        self._outbox = outbox
        self._function = load_function(config.policy, "policy", config)

    @activity.defn(name="sluicegate.policy")
    async def ask(self, order: PolicyOrder) -> Ruling:
        if self._function is None:
            return Ruling()
        try:
            async with asyncio.timeout(POLICY_TIMEOUT):
                return self._ruling(await call_hook(self._function, order.task))
        except Exception as error:
            self._calls.complain(order.task.id, "the policy failed", error)
            if provider := order.task.provider:
                failed = Observed("", "", "", Symptom.POLICY_FAILED, task=task_key(order.task.id))
                self._outbox.hint(provider, failed)
            waiting = TaskError(code=ErrorCode.POLICY_WAIT, message=_FAILED)
            return Ruling(error=waiting, wait=backoff(order.waits))

    def _ruling(self, answer: object) -> Ruling:
        match answer:
            case None:
                return Ruling()
            case Reject(reason):
                message = self._calls.text(reason)
                return Ruling(error=TaskError(code=ErrorCode.POLICY_REJECTED, message=message))
            case Wait(duration, reason):
                message = self._calls.text(reason or "the policy gave no reason")
                waiting = TaskError(code=ErrorCode.POLICY_WAIT, message=message)
                return Ruling(error=waiting, wait=max(parse_duration(duration), _SHORTEST_WAIT))
        raise TypeError(f"it must return None, Wait or Reject, not {type(answer).__name__}")
