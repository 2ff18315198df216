"""Applies the settings in a handler's table without changing the handler, which may be shared."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ValidationError

from sluicegate.handlers.contract import (
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    Running,
    Submitted,
    Succeeded,
)
from sluicegate.handlers.http.handler import JsonParams
from sluicegate.handlers.http.tables import Settings
from sluicegate.model.errors import ConfigError, describe_invalid

Hook = Callable[[Any, Context], Any]

ATTRIBUTES = Settings.model_fields.keys() - {"prepare", "credential"}


class Configured(Handler[Any]):
    def __init__(self, handler: Handler[Any], settings: Settings, hook: Hook | None):
        self._handler = handler
        self._hook = hook
        self.key = handler.key
        self.single_request = handler.single_request
        for name in ATTRIBUTES:
            source = settings if name in settings.model_fields_set else handler
            setattr(self, name, getattr(source, name))

    @property
    def params_model(self) -> type[BaseModel]:
        return self._handler.params_model

    @property
    def can_find(self) -> bool:
        return self._handler.can_find

    def check(self, params: BaseModel) -> None:
        self._handler.check(params)

    async def prepare(self, params: BaseModel, ctx: Context) -> Any:
        if self._hook:
            params = await self._run(self._hook, params, ctx)
        return await self._handler.prepare(params, ctx)

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        return await self._handler.submit(params, ctx)

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        return await self._handler.poll(job, ctx)

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        return await self._handler.find(params, ctx)

    async def probe(self, ctx: Context) -> None:
        await self._handler.probe(ctx)

    async def cancel(self, job: Job, ctx: Context) -> None:
        await self._handler.cancel(job, ctx)

    async def _run(self, hook: Hook, params: BaseModel, ctx: Context) -> BaseModel:
        # A copy, so that a hook that edits in place cannot put a signed URL into the record.
        plain = isinstance(params, JsonParams)
        copy = params.model_dump() if plain else params.model_copy(deep=True)
        # A plain function may block, as signing with a cloud SDK does.
        result = await asyncio.to_thread(hook, copy, ctx)
        if inspect.isawaitable(result):
            result = await result
        try:
            return self.params_model.model_validate(result)
        except ValidationError as error:
            # The deployment's fault and not the task's, which therefore waits for a fix.
            problem = describe_invalid(error)
            raise ConfigError(f"the prepare hook must return the parameters: {problem}") from None
