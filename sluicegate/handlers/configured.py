"""Applies the settings in a handler's table without changing the handler, which may be shared."""

import json
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from sluicegate.handlers.bodies import Unusable, reply_seconds
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    NotSent,
    Running,
    Stated,
    Submitted,
    Succeeded,
)
from sluicegate.handlers.credentials import mask, unmask
from sluicegate.handlers.documents import check_result
from sluicegate.handlers.estimates import Estimator
from sluicegate.handlers.fetch import FetchRefused, FileMissing, Take, stream
from sluicegate.handlers.folder import Folder
from sluicegate.handlers.http.billed import JsonParams, TableHandler
from sluicegate.handlers.http.tables import EndpointTable, LimitHeaders, Settings, TenantsTable
from sluicegate.handlers.renewal import KeySource, call_hook
from sluicegate.handlers.tenants import TenantAccess
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    InvalidTask,
    WorkersDiffer,
    describe_invalid,
)
from sluicegate.model.files import File, check_total, files_in, replace_files
from sluicegate.model.records import Overlay
from sluicegate.model.units import parse_duration
from sluicegate.model.usage import Usage

T = TypeVar("T")
Hook = Callable[[Any, Context], Any]

ATTRIBUTES = Settings.model_fields.keys() - {"prepare", "credential", "usage", "callback"}

_ISSUED = "issued key"
_NOT_TRUSTED = (
    "a tenant's task does not send the key to the provider's API for a link that may be a model's "
    "words; if it cannot be, list that origin in trusted_origins"
)


def other_kind(key: str) -> WorkersDiffer:
    return WorkersDiffer(
        f"the workers have another kind of handler under the key {key!r}, or another provider for "
        "it; restart them with the command's file"
    )


class Configured(Handler[Any]):
    """Also ends a job whose reply or result can never be used, whichever handler polled it."""

    def __init__(
        self,
        handler: Handler[Any],
        settings: Settings,
        folder: Folder,
        hook: Hook | None = None,
        keys: KeySource | None = None,
    ):
        self.inner = handler
        self._settings = settings
        self._folder = folder
        self._hook = hook
        self._keys = keys
        self.key = handler.key
        self._timeout_is_set = "submit_timeout" in settings.model_fields_set
        self.prompt = handler.prompt if isinstance(handler, TableHandler) else None
        self.callback = settings.callback
        self.single_request = handler.single_request
        for name in ATTRIBUTES:
            source = settings if name in settings.model_fields_set else handler
            setattr(self, name, getattr(source, name))
        try:
            self.estimator = Estimator(handler, settings.usage, self.prices, self.units)
            sources = settings.limit_headers if isinstance(settings, EndpointTable) else ()
            stated = [each.unit for each in sources if isinstance(each, LimitHeaders)]
            self.estimator.check_gives("limit_headers", stated)
            self.estimator.check_gives("refunded_units", self.refunded_units)
            self.tenant_access: TenantAccess | None = None
            if isinstance(self.tenants, TenantsTable | Mapping):
                table = TenantsTable.model_validate(self.tenants)
                self.tenant_access = TenantAccess(handler, table)
        except BadInput as error:
            raise ConfigError(f"handlers.{self.key}: {error}") from None

    @cached_property
    def overlay(self) -> Overlay | None:
        """A command sends this along, so that its own file says what is asked and its price."""
        if not isinstance(self.inner, TableHandler):
            return None
        prices = self._settings.model_dump(mode="json", include={"prices", "batch_discount"})
        table = self.inner.shape() | prices | {"reasks": self.reasks}
        return Overlay(handler=self.key, table=table, kind=self.inner.kind)

    def under(self, overlay: Overlay) -> "Configured":
        """This handler as another file has it. Raises `InvalidTask` if that is of another kind."""
        if overlay == self.overlay:
            return self
        if not (self.overlay and self.overlay.table.keys() == overlay.table.keys()):
            raise other_kind(self.key)
        assert isinstance(self.inner, TableHandler)
        prices = Settings(prices=overlay.table["prices"]).prices
        fields = self.inner.reshaped(overlay.table) | {
            "prices": prices,
            "reasks": overlay.table["reasks"],
        }
        table = self.inner.table.model_copy(update=fields)
        return Configured(self.inner.with_table(table), table, self._folder, self._hook, self._keys)

    @property
    def has_key(self) -> bool:
        return bool(self.api_key_env or self._keys)

    @cached_property
    def params_model(self) -> type[BaseModel]:
        return self.inner.params_model

    @cached_property
    def file_params(self) -> Collection[str]:
        return self.inner.file_params

    @property
    def can_find(self) -> bool:
        return self.inner.can_find

    @property
    def direct(self) -> bool:
        return self.inner.direct

    def submit_seconds(self, estimate: Usage) -> float:
        """How long the submit of a task with this estimate may take."""
        if isinstance(self.inner, TableHandler) and not self._timeout_is_set:
            return self.inner.submit_seconds(estimate)
        return parse_duration(self.submit_timeout)

    def typical(self, estimate: Usage) -> Usage:
        """What a call with this estimate is likely to use. Empty if nothing more is known."""
        return self.inner.typical(estimate) if isinstance(self.inner, TableHandler) else {}

    @property
    def states_limits(self) -> bool:
        """Whether the provider's replies may say what it allows."""
        if isinstance(self.inner, TableHandler):
            return bool(self.inner.table.limit_headers)
        return type(self.inner).limits_in is not Handler.limits_in

    def limits_in(self, headers: httpx.Headers) -> Sequence[Stated]:
        """Only those in a unit that this handler counts."""
        return [s for s in self.inner.limits_in(headers) if self.estimator.gives(s.unit)]

    def check(self, params: BaseModel) -> None:
        files = files_in(params)
        for file in files:
            if file.sha256 is None or file.size is None:
                raise InvalidTask(
                    f"the file {file.path!r} lacks its sha256 and size, which `Client.submit` adds "
                    'to a `File` and to {"$file": path}'
                )
        check_total([file.size or 0 for file in files])
        self.inner.check(params)

    def check_size(self, file: File) -> None:
        if isinstance(self.inner, TableHandler):
            self.inner.check_sizes([file])

    def check_takes_files(self, given: object, params: BaseModel) -> None:
        """A model must not drop a file, or keep it as plain data that would be sent for it.

        Nor may it make a stored one of other data, since nobody has checked whose that is.
        """
        taken: list[object] = []
        replace_files(params, taken.append)
        named = files_in(given)
        for file in map(File.of, taken):
            if file.sha256 and file not in named:
                raise InvalidTask(f'write the file {file.path[:200]!r} as {{"$file": path}}')
        if not isinstance(self.inner, TableHandler):
            taken = [file for file in taken if isinstance(file, File)]
        if len(taken) < len(named):
            raise InvalidTask(
                f"handler {self.key!r} takes no local file in that parameter; upload the file and "
                "pass its URL, or give the field of its model the type `File`"
            )

    async def prepare(self, params: BaseModel, ctx: Context) -> Any:
        for file in files_in(params):
            ctx.copies[str(file.sha256)] = await self._folder.fetch(file)
        if self._keys:  # Asked for here, a slow key takes nothing from the submit's time.
            ctx = replace(ctx, api_key=(await self._keys.get(ctx)).text)
        if self._hook:
            params = await self._run(self._hook, params, ctx)
        return await self.inner.prepare(params, ctx)

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        cap = reply_seconds.set(math.inf)
        try:
            # A second request would pass the rate, so the task goes back in line with the new key.
            answer = await self._keyed(partial(self.inner.submit, params), ctx, repeat=False)
        finally:
            reply_seconds.reset(cap)
        if isinstance(answer, Submitted) and self.direct:
            raise ConfigError(
                f"submit created the job {answer.job_id!r}, but handler {self.key!r} has no poll; "
                "give it one"
            )
        return _storable(answer)

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        try:
            answer = await self._keyed(lambda ctx: self.inner.poll(_shown(job, ctx), ctx), ctx)
        except Unusable as error:
            return Failed(str(error), error.code)
        return _storable(answer)

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        return await self._keyed(lambda ctx: self.inner.find(params, ctx), ctx)

    async def probe(self, ctx: Context) -> None:
        await self._keyed(self.inner.probe, ctx)

    async def cancel(self, job: Job, ctx: Context) -> None:
        await self._keyed(lambda ctx: self.inner.cancel(_shown(job, ctx), ctx), ctx)

    async def download(
        self, url: str, take: Take[T], ctx: Context, *, may_be_text: bool, **options: Any
    ) -> T:
        """Fetch a file that a result links to, with the key wherever the handler sends it.

        But a link that `may_be_text` could be a model's words. A tenant could have chosen them to
        be an address in the provider's API, where the key would read other tenants' jobs.
        """

        async def attempt(ctx: Context) -> T:
            return await stream(
                url, take, trusted=lambda url: self.inner.file_headers(url, ctx), **options
            )

        try:
            wants_key = self.inner.file_headers(httpx.URL(url), ctx) is not None
        except (httpx.InvalidURL, UnicodeError):
            wants_key = False
        if wants_key and may_be_text and ctx.tenant and self._is_api(url):
            try:
                return await stream(url, take, **options)
            except FetchRefused as error:
                raise FetchRefused(f"{error}; {_NOT_TRUSTED}") from None
        return await (self._keyed(attempt, ctx) if wants_key else attempt(ctx))

    def _is_api(self, url: str) -> bool:
        """A handler in Python says in `file_headers` which URLs may have the key."""
        return isinstance(self.inner, TableHandler) and self.inner.endpoint.is_api(httpx.URL(url))

    async def _keyed(
        self, call: Callable[[Context], Awaitable[T]], ctx: Context, *, repeat: bool = True
    ) -> T:
        """Make a call with the key from `credential`, if there is one, and renew a refused key."""
        if not self._keys:
            return await call(ctx)
        key = await self._keys.get(ctx)
        try:
            answer = await call(replace(ctx, api_key=key.text))
        except Exception as error:
            if not _refuses_key(error):
                raise
            self._keys.refused(ctx, key)
            if repeat:
                return await self._keyed(call, ctx, repeat=False)
            if key.has_worked and isinstance(error, AccountRejected):
                raise NotSent(f"the key has expired, and is being renewed: {error}") from error
            raise
        if isinstance(answer, NoResult) and _refuses_key(answer.cause):
            self._keys.refused(ctx, key)
            return await self._keyed(call, ctx, repeat=False) if repeat else answer
        key.has_worked = True
        return _hidden(answer, key.text)

    async def _run(self, hook: Hook, params: BaseModel, ctx: Context) -> BaseModel:
        # A copy, so that a hook that edits in place cannot put a signed URL into the record.
        plain = isinstance(params, JsonParams)
        copy = params.model_dump() if plain else params.model_copy(deep=True)
        result = await call_hook(hook, copy, ctx)
        try:
            return self.params_model.model_validate(result)
        except ValidationError as error:
            # The deployment's fault and not the task's, which therefore waits for a fix.
            problem = describe_invalid(error)
            raise ConfigError(f"the prepare hook must return the parameters: {problem}") from None


def _refuses_key(error: Exception | None) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 401
    if isinstance(error, FileMissing):
        return error.status == 401
    return isinstance(error, AccountRejected)


def _storable(answer: T) -> T | Failed:
    if isinstance(answer, Succeeded):
        try:
            check_result(answer.result)
        except Unusable as error:
            status, job_id = answer.provider_status, answer.job_id
            return Failed(str(error), error.code, status, job_id, usage=answer.usage)
    return answer


def _hidden(answer: T, key: str) -> T:
    """Mark the place of an issued key in a job's id and state, for the next key to fill."""
    changes: dict[str, Any] = {}
    if isinstance(answer, Submitted) and isinstance(answer.job_id, str):
        changes["job_id"] = mask(answer.job_id, key, _ISSUED)
    if isinstance(answer, Submitted | Running) and answer.state:
        changes["state"] = _rewritten(answer.state, lambda text: mask(text, key, _ISSUED))
    return replace(answer, **changes) if changes else answer  # type: ignore[type-var]


def _shown(job: Job, ctx: Context) -> Job:
    def show(text: str) -> str:
        return unmask(text, ctx.api_key, _ISSUED)

    return Job(show(job.id), _rewritten(job.state, show))


def _rewritten(state: Mapping[str, Any], change: Callable[[str], str]) -> Mapping[str, Any]:
    try:
        text = json.dumps(dict(state), default=str)
    except (ValueError, TypeError):
        return state  # A job must not be lost over its handler's notes.
    return state if change(text) == text else json.loads(change(text))
