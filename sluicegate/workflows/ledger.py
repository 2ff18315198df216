"""The tenant ledger's workflow."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from sluicegate.activities.delivery import Delivery
from sluicegate.admission.ledger import LEDGER, Ledger
from sluicegate.admission.messages import Borrow, Loan
from sluicegate.admission.terms import Layers
from sluicegate.model.config import TenantConfig
from sluicegate.model.logs import log
from sluicegate.model.reports import TenantStatus
from sluicegate.store.names import LEDGER_WORKFLOW
from sluicegate.store.singletons import (
    DIRECTORY_MEMO,
    Directory,
    LedgerSettings,
    Replaced,
    TenantChanges,
)
from sluicegate.workflows.common import UNTIL_DONE, Signal, history_is_long
from sluicegate.workflows.singleton import LEDGER_SUMMARY, SingletonRun, fail_if_reset

_OVERRIDES_BYTES = 900_000
"""Bytes of the carried state, and of a status, that run-time values may take."""
_MOST_LISTED = 20
"""More tenants than this share one entry in the log of changes, so that they do not fill it."""


@workflow.defn(name=LEDGER_WORKFLOW)
class LedgerWorkflow:
    @workflow.init
    def __init__(self, state: bytes) -> None:
        self._run = SingletonRun()
        self._ledger = Ledger(LEDGER.unpack(state))
        self._offered = 0
        self._directory: Directory | None = None

    @workflow.run
    async def run(self, state: bytes) -> None:
        fail_if_reset()
        while not (self._run.end_run or history_is_long(state)):
            self._run.begin_pass(self._ledger.state)
            self._ledger.begin_recount(workflow.time())
            self._run.recount(self._ledger.state.budgets.spending.recount, self._ledger.recounted)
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
        ledger, old = self._ledger, self._ledger.state.layers
        new = _changed(ledger, changes)
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        listed = names if len(names) <= _MOST_LISTED else []
        if changes.layer == "operator":
            listed = list(changes.tenants)[:_MOST_LISTED]
        before = [ledger.terms(name) for name in listed]
        ledger.set_layers(new)
        self._run.wake()
        if changes.layer == "plan":  # which an operator's override may hide
            plans = {t: (old.get(t, Layers()).plan, new.get(t, Layers()).plan) for t in listed}
            return Replaced(count=len(names), terms=plans)
        terms = {t: (was, ledger.terms(t)) for t, was in zip(listed, before, strict=True)}
        return Replaced(count=len(terms), terms=terms)

    @set_tenants.validator
    def _check_changes(self, changes: TenantChanges) -> None:
        self._run.refuse_if_ended()
        fail_if_reset()
        tenants = _changed(self._ledger, changes)
        if sum(_size(*each) for each in tenants.items()) > _OVERRIDES_BYTES:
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
        return LEDGER.pack(self._ledger.state)

    @staticmethod
    def catch_up(state: bytes, unread: Iterable[Signal]) -> bytes:
        """The state after signals and updates that it does not reflect yet."""
        ledger = Ledger(LEDGER.unpack(state))
        for signal in unread:
            apply_order(ledger, signal.name, signal.args)
        return LEDGER.pack(ledger.state)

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
        ledger.set_layers(_changed(ledger, TenantChanges.model_validate(args[0])))


def _configure(ledger: Ledger, args: Sequence[Any]) -> None:
    try:
        settings = LedgerSettings.model_validate(args[0] if args else None)
    except ValidationError:
        log.warning("the ledger dropped malformed settings: %.200r", args)
    else:
        ledger.configure(settings.tenants, settings.providers, settings.handlers, settings.digest)


def _changed(ledger: Ledger, changes: TenantChanges) -> dict[str, Layers]:
    layers = dict(ledger.state.layers)
    if changes.replace:
        layers = {t: Layers(operator=each.operator) for t, each in layers.items()}
    for tenant, values in changes.tenants.items():
        parsed = TenantConfig.model_validate(values)
        fields: dict[str, Any] = {name: getattr(parsed, name) for name in values}
        layers[tenant] = layers.get(tenant, Layers()).changed(
            changes.layer, fields, keep_budgets=changes.keep_budgets
        )
    return {tenant: each for tenant, each in layers.items() if each != Layers()}


def _size(tenant: str, layers: Layers) -> int:
    budgets = len(layers.plan.budget or ()) + len(layers.operator.budget or ())
    return len(tenant.encode()) + 14 + 10 * budgets
