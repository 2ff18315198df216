"""Keeps the copy of the controls up to date, from within admission or the ledger."""

import asyncio
import hashlib
from collections.abc import Callable

from temporalio import workflow

from sluicegate.activities.delivery import Delivery
from sluicegate.workflows.common import UNTIL_DONE

_COPIED_MEMO = "sluicegate.copied"
"""The digest of the controls that the copy is known to have. A memo passes to the next run."""
_SMALL = 20_000
_BYTES_A_SECOND = 20_000
"""Large controls are saved rarely. Clients note each change in the copy meanwhile."""


class Copier:
    def __init__(self, pack: Callable[[], bytes]) -> None:
        self._pack = pack
        self._stale = self._saving = False

    def changed(self) -> None:
        self._stale = True
        if not self._saving:
            self._saving = True
            asyncio.create_task(self._save())  # noqa: RUF006 (the SDK keeps it)

    async def _save(self) -> None:
        while self._stale:
            self._stale, controls = False, self._pack()
            digest = hashlib.sha256(controls).hexdigest()[:16]
            if digest == workflow.memo_value(_COPIED_MEMO, ""):
                break
            # Should this run end before the save does, the next cannot know what the copy has.
            workflow.upsert_memo({_COPIED_MEMO: ""})
            await workflow.execute_activity_method(
                Delivery.save_controls,
                args=[controls, workflow.time()],
                summary="Copy the controls",
                **UNTIL_DONE,
            )
            workflow.upsert_memo({_COPIED_MEMO: digest})
            if len(controls) > _SMALL:
                await workflow.sleep(len(controls) / _BYTES_A_SECOND, summary="Until the next copy")
        self._saving = False
