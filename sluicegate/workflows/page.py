"""A workflow that exists for its input, which readers take from its history."""

from temporalio import workflow

from sluicegate.store.names import PAGE_WORKFLOW


@workflow.defn(name=PAGE_WORKFLOW)
class PageWorkflow:
    def __init__(self) -> None:
        self._discarded = False

    @workflow.run
    async def run(self, data: bytes, keep: bool) -> None:
        # Retention only counts from the close.
        await workflow.wait_condition(lambda: self._discarded or not keep)

    @workflow.signal
    def discard(self) -> None:
        self._discarded = True
