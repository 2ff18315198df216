"""Vendors' batch APIs, each as the handler of an ordinary job that carries a bundle's calls."""

from functools import partial
from typing import Any

from pydantic import BaseModel

from sluicegate.handlers.batches.anthropic import AnthropicBatches
from sluicegate.handlers.batches.handler import BatchHandler
from sluicegate.handlers.batches.openai import OpenAiBatches
from sluicegate.handlers.batches.prices import Totals, discounted
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import Context
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.http.tables import Settings
from sluicegate.handlers.presets.chat import AnthropicMessages, OpenAiChat
from sluicegate.model.errors import InvalidTask
from sluicegate.store.storage import Storage

__all__ = ["batch_handler", "discounted"]


def batch_handler(
    direct: Configured, storage: Storage, credentials: Credentials
) -> "ConfiguredBatches":
    """The handler that sends the calls of `direct` in batches. Raises `InvalidTask`."""
    if isinstance(direct.inner, OpenAiChat):
        return ConfiguredBatches(OpenAiBatches(direct, storage, credentials), direct)
    if isinstance(direct.inner, AnthropicMessages):
        return ConfiguredBatches(AnthropicBatches(direct, storage, credentials), direct)
    raise InvalidTask(
        f"handler {direct.key!r} has no batch API; only those with the preset openai-chat or "
        "anthropic-messages have one"
    )


class ConfiguredBatches(Configured):
    """Has the keys of the direct handler. That one's hook runs for each call, and not here."""

    def __init__(self, handler: BatchHandler, direct: Configured) -> None:
        super().__init__(handler, Settings(), direct._folder, keys=direct._keys)
        self._batches = handler
        self.estimator = Totals(direct.inner, {}, direct.prices, direct.estimator.units)

    async def prepare(self, params: BaseModel, ctx: Context) -> Any:
        """An upload may be the first to learn that an issued key has expired."""
        return await self._keyed(partial(self.inner.prepare, params), ctx)

    async def delete_upload(self, name: str, ctx: Context) -> str | None:
        return await self._keyed(partial(self._batches.delete_upload, name), ctx)
