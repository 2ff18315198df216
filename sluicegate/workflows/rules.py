"""Which release's rules a run of admission or the ledger follows."""

from temporalio import workflow


def begun_by_0_1() -> bool:
    """Whether a worker of release 0.1 began this run. Call it once, as the run starts.

    Such a run must behave the same on every worker, so it ignores all that 0.1 would drop. Any
    other run has a marker in its history, which keeps a worker of 0.1 from advancing it.
    """
    return not workflow.patched("rules-0.2")
