"""Keeps the copy of the controls up to date, from within admission or the ledger."""

import asyncio
import hashlib
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from pydantic_core import to_json
from temporalio import workflow

from sluicegate.activities.delivery import Delivery
from sluicegate.admission.controls import controls_of, pack_controls
from sluicegate.admission.ledger import LedgerState
from sluicegate.admission.state import AdmissionState
from sluicegate.workflows.common import UNTIL_DONE

_COPIED_MEMO = "sluicegate.copied"
"""The digest of the controls that the copy is known to have. A memo passes to the next run."""


class Copier:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._seen: dict[str, Any] | None = None
        self._saving = False

    def keep_up(self, state: AdmissionState | LedgerState) -> None:
        if self._saving or controls_of(state) == self._seen:
            return
        self._seen = deepcopy(controls_of(state))
        digest = hashlib.sha256(to_json(self._seen)).hexdigest()[:16]
        if digest != workflow.memo_value(_COPIED_MEMO, ""):
            self._saving = True
            asyncio.create_task(self._save(pack_controls(state), digest))  # noqa: RUF006 (the SDK keeps it)

    async def _save(self, controls: bytes, digest: str) -> None:
        # Should this run end before the save does, the next cannot know what the copy has.
        workflow.upsert_memo({_COPIED_MEMO: ""})
        await workflow.execute_activity_method(
            Delivery.save_controls,
            args=[controls, workflow.time()],
            summary="Copy the controls",
            **UNTIL_DONE,
        )
        workflow.upsert_memo({_COPIED_MEMO: digest})
        self._saving = False
        self._wake()
