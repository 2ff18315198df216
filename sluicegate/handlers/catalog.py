"""The handlers and providers of a deployment, and whether a task fits them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from sluicegate.admission.cost import encode
from sluicegate.admission.limits import InForce, LimitsState
from sluicegate.admission.messages import POOL, Lane, ProviderSettings
from sluicegate.admission.refusals import never_fits
from sluicegate.admission.terms import UNSET, TenantTerms
from sluicegate.handlers.batches import batch_handler
from sluicegate.handlers.configured import Configured, other_kind
from sluicegate.handlers.contract import Context, Handler
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.estimates import Estimate
from sluicegate.handlers.folder import Folder
from sluicegate.handlers.http.billed import JsonParams
from sluicegate.handlers.http.tables import Settings
from sluicegate.handlers.loading import load_handlers
from sluicegate.handlers.tenants import TenantAccess, reached_from
from sluicegate.model.config import AccountConfig, Config, ProviderConfig
from sluicegate.model.errors import (
    ConfigError,
    InvalidInput,
    InvalidTask,
    WorkersDiffer,
    describe_invalid,
    unknown_name,
)
from sluicegate.model.files import KEY, files_in
from sluicegate.model.limits import KINDS, Kind, Limit, Limits, parse_concurrency, parse_rate
from sluicegate.model.params import MAX_BYTES, as_json, check_storable, too_large
from sluicegate.model.records import Bundle, Overlay, TaskSpec, plain
from sluicegate.model.units import LONGEST, format_duration, parse_duration
from sluicegate.model.usage import BATCHES, TASKS, Usage, total
from sluicegate.store.bundles import BundledCall, unpack_calls
from sluicegate.store.job_record import Call
from sluicegate.store.shapes import Plan
from sluicegate.store.storage import Storage

_NAMES_A_FILE = to_json(KEY)
_MOST_VARIANTS = 100
_UPLOAD_BYTES_A_SECOND = 2**19
_LONGEST_UPLOAD = 200
"""A submit gets this many more seconds at most for its files, which a stopping worker allows."""


class Catalog:
    def __init__(
        self, config: Config, handlers: Iterable[Handler[Any]] = (), storage: Storage | None = None
    ) -> None:
        self.config = config
        self.storage = storage or Storage(config.storage, config.task_queue)
        self.credentials = Credentials()
        folder = Folder(config.files, storage=self.storage)
        self.handlers = {
            key: each if isinstance(each, Configured) else Configured(each, Settings(), folder)
            for key, each in load_handlers(config, handlers, self.credentials, folder).items()
        }
        self.providers = {provider_of(h): ProviderConfig() for h in self.handlers.values()}
        _check_spelling(set(self.providers), set(config.providers))
        self.providers |= config.providers
        accounts = [a for provider in self.providers.values() for a in provider.accounts.values()]
        self.credentials.add(
            [*(h.api_key_env for h in self.handlers.values()), *(a.api_key_env for a in accounts)]
        )
        self._limits = {name: self._read_limits(name) for name in self.providers}
        self._in_force = {
            name: InForce(LimitsState({"": limits})) for name, limits in self._limits.items()
        }
        self._rules_for = lru_cache(10_000)(self._read_rules)
        self._overlaid: dict[tuple[str, bool], Configured] = {}
        self._check_all_units()

    def check_credentials(self) -> None:
        self.credentials.check()

    def handler(self, key: str) -> Configured:
        if key not in self.handlers:
            raise InvalidTask(unknown_name("handler", key, self.handlers))
        return self.handlers[key]

    def for_call(self, call: Call) -> Configured:
        return self._variant(call.handler, call.overlay, batch=BATCHES in call.estimate)

    def for_task(self, spec: TaskSpec) -> Configured:
        batch = spec.bundle is not None and BATCHES in spec.bundle.usage
        return self._variant(spec.handler, spec.overlay, batch=batch)

    def _variant(self, key: str, overlay: Overlay | None, *, batch: bool) -> Configured:
        """A handler under a command's overlay, or the one that sends its calls to a batch API."""
        handler = self.handler(key)
        if overlay and overlay.handler != key:  # The task has moved to another handler.
            overlay = None
        if not (overlay or batch):
            return handler
        name = overlay.model_dump_json() if overlay else key, batch
        if name not in self._overlaid:
            if len(self._overlaid) >= _MOST_VARIANTS:
                self._overlaid.clear()
            handler = handler.under(overlay) if overlay else handler
            if batch:
                handler = batch_handler(handler, self.storage, self.credentials)
            self._overlaid[name] = handler
        return self._overlaid[name]

    def tenant_access(self, key: str) -> list[TenantAccess]:
        """What limits a tenant's sight of a task of this handler. Empty if it sees no payload.

        A handler without `tenants` has the limits of all the open ones that fall back to it.
        """
        if key in self.handlers and (own := self.handlers[key].tenant_access):
            return [own]
        fallbacks = {name: handler.fallback for name, handler in self.handlers.items()}
        return [
            handler.tenant_access
            for name, handler in self.handlers.items()
            if handler.tenant_access and key in reached_from(name, fallbacks)
        ]

    @cached_property
    def priced_units(self) -> frozenset[str]:
        """The units that some handler's `prices` derive."""
        return frozenset(unit for h in self.handlers.values() for unit in h.estimator.prices)

    def attach(self, spec: TaskSpec, within: str = "") -> TaskSpec:
        """Return the task with the digests of its local files, which it reads. Then `check` it."""
        handler = self.handlers.get(spec.handler)
        # A request may yet go to another handler, which takes larger files.
        settled = not isinstance(spec.params, BaseModel)
        check_size = handler.check_size if handler and settled else None
        folder = Folder(self.config.files, within, check_size, private=bool(within))
        params = folder.attach(spec.params, handler.file_params if handler else ())
        return spec.model_copy(update={"params": params})

    def check(self, spec: TaskSpec, created: datetime | None = None) -> TaskSpec:
        """Return the task as it is stored, with its provider. Raises `InvalidTask`."""
        return self.check_and_estimate(spec, created)[0]

    def check_and_estimate(
        self, spec: TaskSpec, created: datetime | None = None, *, accepted: bool = False
    ) -> tuple[TaskSpec, Estimate]:
        """A task that a client has `accepted` may wait for a pool, where a new one is refused."""
        handler = self.for_task(spec)
        provider = spec.provider or provider_of(handler)
        if provider not in self.providers:
            raise InvalidTask(unknown_name("provider", provider, self.providers))
        if provider != provider_of(handler) and self._has_keys_of_others(provider):
            raise InvalidTask(
                f"provider {provider!r} has keys for other handlers, "
                f"which handler {spec.handler!r} must not be sent"
            )
        if "*" in (spec.account, spec.tenant):
            raise InvalidTask('"*" stands for the defaults, and is not a tenant or an account')
        if spec.account:
            self.check_account(provider, spec.account)
        elif not (accepted and self.lacks_key(spec.handler, provider)):
            self._check_without_account(spec.handler, provider)
        if self.config.require_tenant and not spec.tenant:
            raise InvalidTask("this deployment requires a tenant")
        if spec.at or spec.delay is not None or spec.timeout is not None:
            _check_times(spec, created or datetime.now(UTC))

        if spec.bundle:  # Its command has checked each call, and admission says what fits.
            return spec.model_copy(update={"provider": provider}), self._of_bundle(spec)

        data, params = _params_as_json(handler, spec.params)
        stored = {"provider": provider, "params": self._stored(data, "params")}
        if spec.metadata:
            check_storable(spec.metadata, "metadata")
            stored["metadata"] = self._stored(as_json(spec.metadata), "metadata")
        spec = spec.model_copy(update=stored)
        estimate = handler.estimator.estimate(params, spec.usage)
        if not (limited := {rule.unit for rule in self.limits_on(spec)}):
            return spec, estimate
        if lacking := limited & estimate.lacking.keys():
            raise InvalidTask(
                f"a limit counts {min(lacking)}, and handler {spec.handler!r} has no estimate of "
                f"{estimate.lacking[min(lacking)]}; give the handler or the task a `usage`"
            )
        account = spec.account or (POOL if self._is_pooled(spec) else "")
        cost = encode(estimate.usage)
        if problem := never_fits(
            cost, Lane("", account, spec.handler), provider, self._in_force[provider]
        ):
            raise InvalidTask(problem)
        return spec, estimate

    def calls_of(self, bundle: Bundle, key: str) -> list[BundledCall]:
        """A bundle that has moved to another handler has that one's estimates."""
        calls, handler = unpack_calls(bundle.calls), self.handler(key)
        if key == bundle.handler:
            return calls
        models = (_params_as_json(handler, call.params)[1] for call in calls)
        estimates = (handler.estimator.estimate(model, {}).usage for model in models)
        return [call._replace(estimate=each) for call, each in zip(calls, estimates, strict=True)]

    def _of_bundle(self, spec: TaskSpec) -> Estimate:
        assert spec.bundle
        usage = spec.bundle.usage
        if spec.handler != spec.bundle.handler:
            if BATCHES in usage or not self.handler(spec.handler).direct:
                raise InvalidTask(f"handler {spec.handler!r} cannot take this bundle")
            usage = total(call.estimate for call in self.calls_of(spec.bundle, spec.handler))
        return Estimate(usage, self.for_task(spec).estimator.lacking(usage))

    def estimate(self, spec: TaskSpec) -> Usage:
        """What a task is expected to use, with `tasks` and priced units. Raises `InvalidTask`."""
        return self.check_and_estimate(spec, None)[1].usage

    def tenants(self) -> dict[str, TenantTerms]:
        terms = {
            name: TenantTerms(t.quota, t.weight, t.budget, t.over_budget, t.timezone)
            for name, t in self.config.tenants.items()
        }
        if timezone := self.config.timezone:
            terms["*"] = terms.get("*", UNSET).over(TenantTerms(timezone=timezone))
        return terms

    def check_units(self, where: str, rules: Iterable[Limit], provider: str | None) -> None:
        """Refuse a limit that would count nothing. Without a provider, it is a tenant's."""
        handlers = self.handlers.values()
        givers = [h.estimator for h in handlers if provider in (None, provider_of(h))]
        for rule in rules:
            if givers and not any(giver.gives(rule.unit) for giver in givers):
                problem = unknown_name("unit", rule.unit, {u for g in givers for u in g.units})
                raise ConfigError(
                    f"{where}: none of its handlers gives the unit of {str(rule)!r} ({problem}); "
                    "give a handler `usage` or `prices`"
                )

    def check_account(self, provider: str, account: str) -> None:
        accounts = self.providers[provider].accounts
        if accounts and account not in accounts and "*" not in accounts:
            raise InvalidTask(
                f"provider {provider!r}: {unknown_name('account', account, accounts)}"
            )

    def lacks_key(self, handler: str, provider: str) -> bool:
        """Whether only accounts have keys, and no pool lets a task use one without naming it."""
        config = self.providers[provider]
        return self._has_keys(provider) and not (config.pool or self.handlers[handler].has_key)

    def check_pooled(self, call: Call) -> None:
        """Refuse the account that a task was given for a submit, unless this file allows it.

        Admission may have chosen it by an older file, and a retry keeps the one that it had.
        """
        if not call.account:
            self._check_without_account(call.handler, call.provider)
        elif call.account not in self.providers[call.provider].pool:
            raise InvalidTask(
                f"account {call.account!r} is not in the pool of provider {call.provider!r}, and "
                "the task does not name it; list it in `pool`, or `change` the task's account"
            )

    def check_same_kind(self, spec: TaskSpec) -> None:
        """Refuse a command's task that would be sent to another provider than its file names."""
        if spec.overlay and spec.overlay.handler == spec.handler:
            own = self.handler(spec.handler).overlay
            if not (own and own.kind == spec.overlay.kind):
                raise other_kind(spec.handler)

    def plan(self, spec: TaskSpec, created: datetime, *, accepted: bool = False) -> Plan:
        spec, (usage, lacking) = self.check_and_estimate(spec, created, accepted=accepted)
        if spec.bundle and (self.config.policy or self.config.on_final):
            raise WorkersDiffer(
                "the workers have a `policy` or `on_final`, which must see each row; "
                "run with --task-per-row"
            )
        provider = spec.provider
        assert provider is not None
        handler = self.for_task(spec)
        tenants = [self.config.tenants.get(name) for name in (spec.tenant, "*") if name]
        most = (t.max_waiting for t in tenants if t and t.max_waiting is not None)
        upload = sum(file.size or 0 for file in files_in(spec.params)) // _UPLOAD_BYTES_A_SECOND
        # What follows a bundled call that has gone wrong is up to its command, call by call.
        alone = not (spec.bundle and spec.bundle.calls)
        each = {unit: amount / usage[TASKS] for unit, amount in usage.items()}
        return Plan(
            provider=provider,
            submit_timeout=handler.submit_seconds(each) + min(upload, _LONGEST_UPLOAD),
            job_timeout=parse_duration(handler.job_timeout),
            idempotent=alone and handler.idempotent,
            idempotent_for=parse_duration(handler.idempotent_for),
            pays_twice=alone and handler.on_unknown == "resend",
            reasks=handler.reasks if alone else 0,
            refunded=tuple(handler.refunded_units),
            can_find=handler.can_find,
            usage=usage,
            lacking=sorted(lacking),
            pooled=self._is_pooled(spec),
            public_url=self.config.public_url,
            policy=self.config.policy is not None,
            max_waiting=next(most, None) if spec.tenant else None,
        )

    def limits(self, provider: str) -> ProviderSettings:
        return self._limits[provider]

    def _read_limits(self, provider: str) -> ProviderSettings:
        config = self.providers[provider]
        handlers = [h for h in self.handlers.values() if provider_of(h) == provider]
        tables: dict[str, ProviderConfig | AccountConfig] = {"": config, **config.accounts}
        limits: dict[Kind, dict[str, Limits]] = {
            kind: {n: own for n, t in tables.items() if (own := getattr(t, kind)) is not None}
            for kind in KINDS
        }
        rates = {window for h in handlers for window in parse_rate(h.default_rate)}
        limits["rate"].setdefault("", tuple(sorted(rates)))
        slots = min(filter(None, (h.default_concurrency for h in handlers)), default=None)
        if slots and not config.accounts:  # Each account may have that many jobs.
            limits["concurrency"].setdefault("", parse_concurrency(slots))
        unknown_hold = config.unknown_hold
        if unknown_hold is None and handlers and all(handler.direct for handler in handlers):
            unknown_hold = 0  # Concurrency counts open requests, and this one has been closed.
        # An empty pool keeps its tasks waiting. With None they would use their handler's key.
        pooled = config.pool or any(self.lacks_key(h.key, provider) for h in handlers)
        return ProviderSettings(
            limits=limits,
            unknown_hold=unknown_hold,
            max_waiting=config.max_waiting,
            stating=tuple(sorted(h.key for h in handlers if h.states_limits)),
            pool=tuple(dict.fromkeys(config.pool)) if pooled else None,
            timezone=config.timezone or self.config.timezone,
        )

    def api_key(self, call: Call) -> str | None:
        """The account's own key, else that of "*", else the handler's."""
        variable = self.handlers[call.handler].api_key_env
        if call.account:
            # A worker that does not know the account must not bill another one.
            self.check_account(call.provider, call.account)
            accounts = self.providers[call.provider].accounts
            for name in ("*", call.account):
                variable = (name in accounts and accounts[name].api_key_env) or variable
        return self.credentials.key(variable)

    def direct_context(self, task_id: str, spec: TaskSpec, http: httpx.AsyncClient) -> Context:
        """The context for a call that a command makes itself, outside any worker."""
        provider = spec.provider or provider_of(self.handlers[spec.handler])
        account = spec.account or next(iter(self.providers[provider].pool), None)
        call = Call(
            task_id=task_id,
            handler=spec.handler,
            provider=provider,
            account=account,
            tenant=spec.tenant,
            idempotency_key=task_id,
        )
        return Context(
            task_id=task_id,
            idempotency_key=task_id,
            http=http,
            account=account,
            api_key=self.api_key(call),
            tenant=spec.tenant,
            metadata=spec.metadata,
        )

    def _check_without_account(self, handler: str, provider: str) -> None:
        config = self.providers[provider]
        if config.require_account and not config.pool:
            raise InvalidTask(f"provider {provider!r} requires an account")
        if self.lacks_key(handler, provider):
            raise InvalidTask(
                f"the task names no account, and handler {handler!r} has no key of its own; name "
                "an account, give the handler an `api_key_env`, or list the accounts that any "
                f"task may use in `pool` under [providers.{provider}]"
            )

    def _is_pooled(self, spec: TaskSpec) -> bool:
        """Whether a checked task gets its account from the pool, which may be empty for now."""
        provider = spec.provider or ""
        pooled = self.providers[provider].pool or self.lacks_key(spec.handler, provider)
        return bool(pooled and not spec.account)

    def limits_on(self, spec: TaskSpec) -> list[Limit]:
        """The file's limits on a checked task's cost."""
        tenant = spec.tenant and (spec.tenant if spec.tenant in self.config.tenants else "*")
        return self._rules_for(spec.handler, spec.provider or "", spec.account, tenant)

    def _read_rules(
        self, handler: str, provider: str, account: str | None, tenant: str | None
    ) -> list[Limit]:
        limits = self._in_force[provider]
        pooled = not account and self.providers[provider].pool
        accounts = limits.choices(POOL if pooled else account or "")
        rules = [rule.limit for account in accounts for rule in limits.on(account, handler)]
        tables = (self.config.tenants.get(name) for name in (tenant, "*") if name)
        budgets = (table.budget for table in tables if table and table.budget is not None)
        return rules + list(next(budgets, ()) if tenant else ())

    def _check_all_units(self) -> None:
        for name, settings in self._limits.items():
            lists = (each for owners in settings.limits.values() for each in owners.values())
            self.check_units(f"providers.{name}", chain(*lists), name)
        for name, tenant in self.config.tenants.items():
            self.check_units(f"tenants.{name}", tenant.budget or (), None)

    def _has_keys(self, provider: str) -> bool:
        return any(a.api_key_env for a in self.providers[provider].accounts.values())

    def _has_keys_of_others(self, provider: str) -> bool:
        return self._has_keys(provider) and provider in map(provider_of, self.handlers.values())

    def _stored(self, data: bytes, path: str) -> Any:
        if len(data) > MAX_BYTES:
            raise too_large(path)
        if self.credentials.scrub(data) != data:
            raise InvalidTask(f"{path} holds an API key; the handler gets it as ctx.api_key")
        return from_json(data)


def provider_of(handler: Handler[Any]) -> str:
    return handler.provider or handler.key


def _check_spelling(used: set[str], tables: set[str]) -> None:
    """A typo on either side would leave a provider without its limits."""
    unused = {table.casefold(): table for table in tables - used}
    for name in sorted(used - tables):
        if close := get_close_matches(name.casefold(), unused, n=1, cutoff=0.7):
            raise ConfigError(
                f"provider {name!r} has no table, and no handler uses the table of provider "
                f"{unused[close[0]]!r}; fix the spelling, or give {name!r} an empty table"
            )


def _params_as_json(handler: Configured, params: object) -> tuple[bytes, BaseModel]:
    # Before and after, since validation turns bytes into text and text into paths and secrets.
    check_storable(params, "params")
    model: type[BaseModel] = handler.params_model
    try:
        if isinstance(params, BaseModel):
            data = params.model_dump_json(by_alias=True, round_trip=True, fallback=plain).encode()
        else:
            data = as_json(params)
        validated = model.model_validate_json(data, by_name=True)
    except ValidationError as error:
        raise InvalidInput(describe_invalid(error, "params")) from None
    except ValueError as error:
        raise InvalidInput(f"params cannot be stored as JSON: {error}") from None
    if model is not JsonParams:
        check_storable(validated, "params")
    if _NAMES_A_FILE in data or files_in(validated):
        handler.check_takes_files(from_json(data), validated)
    handler.check(validated)
    # What was given is stored, not what validators made of it: the worker validates it again.
    return data, validated


def _check_times(spec: TaskSpec, created: datetime) -> None:
    if spec.delay is not None and spec.at is not None:
        raise InvalidInput("give delay or at, not both")
    delay = max(0, (spec.at - created).total_seconds()) if spec.at else spec.delay or 0
    if delay > LONGEST:
        raise InvalidInput(f"at is more than {format_duration(LONGEST)} away")
    if spec.timeout is not None and delay >= spec.timeout:
        raise InvalidInput(
            f"a delay of {format_duration(delay)} leaves nothing of the timeout of "
            f"{format_duration(spec.timeout)}, which counts from the task's creation"
        )
