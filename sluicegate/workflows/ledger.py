"""The tenant ledger's workflow."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from sluicegate.activities.delivery import Delivery
from sluicegate.admission.controls import pack_controls
from sluicegate.admission.ledger import LEDGER, Ledger
from sluicegate.admission.messages import Borrow, Loan
from sluicegate.admission.terms import UNSET, Layers, TenantTerms
from sluicegate.model.config import TenantConfig
from sluicegate.model.logs import log
from sluicegate.model.reports import TenantStatus
from sluicegate.store.controls import Note
from sluicegate.store.names import LEDGER_WORKFLOW
from sluicegate.store.singletons import (
    DIRECTORY_MEMO,
    Directory,
    LedgerSettings,
    Replaced,
    TenantChanges,
)
from sluicegate.workflows.common import UNTIL_DONE, history_is_long
from sluicegate.workflows.singleton import LEDGER_SUMMARY, SingletonRun, fail_if_reset

_MOST_LISTED = 20
"""More tenants than this share one entry in the log of changes, so that they do not fill it."""


@workflow.defn(name=LEDGER_WORKFLOW)
class LedgerWorkflow:
    @workflow.init
    def __init__(self, state: bytes) -> None:
        self._ledger = Ledger(LEDGER.unpack(state))
        self._run = SingletonRun(lambda: pack_controls(self._ledger.dump()))
        self._offered = 0
        self._directory: Directory | None = None

    @workflow.run
    async def run(self, state: bytes) -> None:
        fail_if_reset()
        spending = self._ledger.state.budgets.spending
        while not (self._run.end_run or history_is_long(state, times=5 if spending.recount else 1)):
            self._run.begin_pass(self._ledger.state.files)
            self._ledger.begin_recount(workflow.time())
            self._run.recount(spending.recount, self._ledger.recounted)
            self._send_offers()
            self._publish()
            await self._run.wait()
            fail_if_reset()
        self._run.continue_as_new(self.snapshot())

    @workflow.signal
    def configure(self, *args: Any) -> None:
        apply_order(self._ledger, "configure", args)
        self._run.wake()

    @workflow.signal
    def lapse(self, *args: Any) -> None:
        apply_order(self._ledger, "lapse", args)
        self._run.wake()

    @workflow.signal(description="Continue as new now.")
    def end_run(self, *_: Any) -> None:
        self._run.end_run = True
        self._run.wake()

    @workflow.update
    def lend(self, borrow: Borrow) -> dict[str, Loan]:
        self._run.wake()
        return self._ledger.lend(borrow)

    @lend.validator
    def _check_borrow(self, borrow: Borrow) -> None:
        self._run.refuse_if_ended()
        fail_if_reset()

    @workflow.update
    def set_tenants(self, changes: TenantChanges) -> Replaced:
        ledger, new = self._ledger, _changed(self._ledger, changes)
        of_plans = changes.layer == "plan"

        def shown(tenant: str) -> TenantTerms:
            """A plan by itself, since an operator's override may hide it."""
            return ledger.plans.get(tenant).plan if of_plans else ledger.terms(tenant)

        names = {**ledger.plans.names, **new} if changes.replace else new
        before = {tenant: shown(tenant) for tenant in names}
        count = ledger.set_layers(new, only=changes.replace)
        self._run.controls_changed |= count > 0
        self._run.wake()
        terms = {tenant: (was, shown(tenant)) for tenant, was in before.items()}
        if of_plans:
            terms = {tenant: pair for tenant, pair in terms.items() if pair[0] != pair[1]}
            return Replaced(count=count, terms=terms if count <= _MOST_LISTED else {})
        return Replaced(count=len(terms), terms=dict(islice(terms.items(), _MOST_LISTED)))

    @set_tenants.validator
    def _check_changes(self, changes: TenantChanges) -> None:
        self._run.refuse_if_ended()
        fail_if_reset()
        if not self._ledger.plans.has_room(_changed(self._ledger, changes), only=changes.replace):
            raise ApplicationError('too many tenants have run-time values; let "*" cover more')

    @workflow.query(description="Each tenant's quota, budgets and use.")
    def tenants(
        self,
        also: list[str] | None = None,
        now: float = 0,
        after: str = "",
        most: int | None = None,
    ) -> list[TenantStatus]:
        return self._ledger.statuses(also or (), max(now, workflow.time()), after, most)

    @workflow.query
    def tenant(self, name: str, now: float = 0) -> TenantStatus:
        return self._ledger.status(name, max(now, workflow.time()))

    def snapshot(self) -> bytes:
        self._ledger.state.budgets.spending.put_off_recount()
        return LEDGER.pack(self._ledger.dump())

    @staticmethod
    def catch_up(state: bytes, unread: Iterable[Note]) -> bytes:
        """The state after signals and updates that it does not reflect yet."""
        ledger = Ledger(LEDGER.unpack(state))
        for signal in unread:
            apply_order(ledger, signal.name, signal.args)
        return LEDGER.pack(ledger.dump())

    def _send_offers(self) -> None:
        state = self._ledger.state
        by_provider: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for number, (provider, tenant) in state.unacknowledged.items():
            if number > self._offered:
                by_provider[provider][number] = tenant
        self._offered = state.offers
        for provider, offers in by_provider.items():
            asyncio.create_task(self._offer(provider, offers))  # noqa: RUF006 (the SDK keeps it)

    async def _offer(self, provider: str, offers: dict[int, str]) -> None:
        await workflow.execute_activity_method(
            Delivery.offer,
            args=[provider, list(offers.values())],
            summary="Tell a provider that tenants have room",
            **UNTIL_DONE,
        )
        self._ledger.acknowledge(offers)

    def _publish(self) -> None:
        state = self._ledger.state
        directory = Directory(providers=state.providers, handlers=state.handlers)
        if directory != self._directory:
            self._directory = directory
            workflow.upsert_memo({DIRECTORY_MEMO: directory})
        workflow.set_current_details(
            f"**{LEDGER_SUMMARY}**\n\n"
            f"{len(state.tenants)} tenants have active tasks. The query `tenants` lists them."
        )


def apply_order(ledger: Ledger, name: str, args: Sequence[Any]) -> None:
    """Carry out a signal or an update that changes tenants' terms. Any other is passed over."""
    if name == "configure":
        _configure(ledger, args)
    elif name == "lapse" and args:
        ledger.lapse(str(args[0]))
    elif name == "set_tenants":
        changes = TenantChanges.model_validate(args[0])
        ledger.set_layers(_changed(ledger, changes), only=changes.replace)


def _configure(ledger: Ledger, args: Sequence[Any]) -> None:
    try:
        settings = LedgerSettings.model_validate(args[0] if args else None)
    except ValidationError:
        log.warning("ignored malformed settings for tenants: %.200r", args)
    else:
        ledger.configure(settings.tenants, settings.providers, settings.handlers, settings.digest)


def _changed(ledger: Ledger, changes: TenantChanges) -> dict[str, Layers]:
    """The new layers of the tenants that the changes name."""
    changed, known = {}, dict[tuple[Layers, str], Layers]()
    for tenant, values in changes.tenants.items():
        old = ledger.plans.get(tenant)
        # Thousands of tenants share a few plans, and a workflow's step must be short.
        if (key := (old, repr(values))) not in known:
            parsed = TenantConfig.model_validate(values)
            fields: dict[str, Any] = {name: getattr(parsed, name) for name in values}
            known[key] = (old._replace(plan=UNSET) if changes.replace else old).changed(
                changes.layer, fields, keep_budgets=changes.keep_budgets, by=changes.by
            )
        changed[tenant] = known[key]
    return changed
