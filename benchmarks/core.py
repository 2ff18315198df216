"""Grants per second of the pure core, with the tenant ledger in the loop.

    python -m benchmarks.core

Each grant goes through its whole life in admission: loan, grant, acknowledgement, settle and
release. The time is this process's CPU time.
"""

import argparse
import time
import uuid
from dataclasses import dataclass
from random import Random

from sluicegate.admission.ledger import Ledger, LedgerState
from sluicegate.admission.messages import (
    Ask,
    Discard,
    Entry,
    Grant,
    Lane,
    Outcome,
    Release,
    Room,
    Settle,
    Ticket,
)
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import AdmissionState
from sluicegate.admission.terms import TenantTerms

GRANTS = 30_000
"""The most that are timed. With 5,000 tenants, two in three of them come from pages."""
_START = 1_800_000_000


@dataclass(frozen=True)
class Speed:
    grants: int
    core_seconds: float
    """In admission and the ledger, with ordering page rewrites and taking in their results."""
    page_seconds: float
    """Carrying rewrites out, which an activity does. Packing and storing pages is not counted."""

    @property
    def grants_per_second(self) -> float:
        return self.grants / self.core_seconds

    @property
    def grants_per_second_with_pages(self) -> float:
        return self.grants / (self.core_seconds + self.page_seconds)


class Loop:
    """Answers whatever admission asks, at once."""

    def __init__(self) -> None:
        self.admission = Admission(AdmissionState("provider", "epoch"))
        self.ledger = Ledger(LedgerState(file={"*": TenantTerms(quota=100)}))
        self.now = float(_START)
        self.page_seconds = 0.0
        self._pages: dict[str, list[Entry]] = {}

    def load(self, waiting: int, tenants: int) -> None:
        """The tenants' tasks were created in turns, so every page is needed in every round."""
        random = Random(0)
        for tenant in range(tenants):
            lane = Lane(f"tenant-{tenant}", "main", "ocr")
            for n in range(tenant, waiting, tenants):
                due, id = _START * 1000 + n, str(uuid.UUID(int=random.getrandbits(128)))
                self.admission.receive(Ask(Entry(lane, Ticket(0, due, due, id))), self.now)
                self.admission.backlog.plan()
                self._rewrite_page()
        assert self.admission.backlog.total == waiting

    def step(self) -> None:
        admission, ledger, state = self.admission, self.ledger, self.admission.state
        self.now += 0.01
        admission.decide(self.now)
        for notice in state.unacknowledged.values():
            if isinstance(notice, Grant):
                admission.receive(Settle(notice.id, Outcome.ANSWERED, True, self.now), self.now)
                admission.receive(Release(notice.id), self.now)
            elif isinstance(notice, Discard):
                del self._pages[notice.page]
        admission.acknowledge(list(state.unacknowledged))
        if batch := state.journal.writing:
            admission.written(batch.number)
        if borrow := state.loans.borrow:
            admission.lent(borrow.version, ledger.lend(borrow))
        if offers := ledger.state.unacknowledged:
            admission.receive(Room([tenant for _, tenant in offers.values()]), self.now)
            ledger.acknowledge(list(offers))
        self._rewrite_page()

    def _rewrite_page(self) -> None:
        if order := self.admission.backlog.rewrite:
            started = time.process_time()
            result, pages = rewrite(order, self._pages[order.page] if order.page else [])
            self._pages |= pages
            self.page_seconds += time.process_time() - started
            self.admission.rewritten(result)


def measure(waiting: int, tenants: int) -> Speed:
    loop = Loop()
    loop.load(waiting, tenants)
    loop.page_seconds = 0
    state, started = loop.admission.state, time.process_time()
    while state.grants < min(waiting, GRANTS):
        loop.step()
    seconds = time.process_time() - started
    return Speed(state.grants, seconds - loop.page_seconds, loop.page_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Grants per second of the pure core.")
    parser.add_argument("--tenants", type=int, nargs="+", default=[5000, 1])
    print("waiting  tenants  grants/s  with page rewrites")
    for tenants in parser.parse_args().tenants:
        speeds = {waiting: measure(waiting, tenants) for waiting in (10_000, 100_000)}
        for waiting, speed in speeds.items():
            print(
                f"{waiting:7,}  {tenants:7,}  {speed.grants_per_second:8,.0f}"
                f"  {speed.grants_per_second_with_pages:18,.0f}"
            )
        small, large = speeds.values()
        print(
            f"cost per grant grows {small.grants_per_second / large.grants_per_second:.2f} times, "
            f"{small.grants_per_second_with_pages / large.grants_per_second_with_pages:.2f} "
            "with page rewrites"
        )


if __name__ == "__main__":
    main()
