"""Takes a result out of a reply, and refuses one that is empty or has the wrong shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
from pydantic import ValidationError

from sluicegate.handlers.bodies import Unusable
from sluicegate.handlers.documents import check_result
from sluicegate.handlers.http.expressions import builds_its_value, mismatch
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.http.tables import ResultCall
from sluicegate.handlers.media import MediaResult
from sluicegate.model.errors import describe_invalid
from sluicegate.store.blobs import MAX_RESULT

_EMPTY: tuple[object, ...] = (None, "", [], {})


class NotNow(Exception):
    """The reply gives no result. That of a job may be there when it is next asked for."""

    def __init__(self, message: str, cause: Exception | None = None) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass
class ResultReader:
    name: str
    """The call's name in its table."""
    call: ResultCall
    model: type[MediaResult] | None
    read_text: Callable[[httpx.Response], str | None]
    ended: Reply
    """The reply that said that the work is done. The result may be in another."""

    def value(self, page: Reply) -> Any:
        call = self.call
        if call.result_format == "text":
            try:
                return page.pick(call.result, body=self.read_text(page.response), **self._extra)
            except Unusable:
                raise
            except Exception as error:  # A preset unpacks the file, which may not be whole yet.
                raise NotNow(f"cannot read the result ({error}): {page}") from None
        if page.response.content and "body" not in page.document:
            raise NotNow(
                f'the result is not JSON; for text, set {self.name}.result_format = "text": {page}'
            )
        return page.pick(call.result, **self._extra)

    def is_empty(self, value: Any) -> bool:
        if isinstance(value, dict | list) and builds_its_value(self.call.result):
            return all(v in _EMPTY for v in (value.values() if isinstance(value, dict) else value))
        return value in _EMPTY

    def misfits(self, page: Reply) -> bool:
        """Whether the reply has another shape than the result's expression expects."""
        return mismatch(self.call.result, page.document | self._extra) is not None

    def checked(self, result: Any, first: Reply) -> Any:
        empty = self.is_empty(result)
        if self.model:
            check_result(result)
            try:
                result = self.model.model_validate({} if result is None else result)
            except ValidationError as error:
                raise NotNow(f"{describe_invalid(error, f'{self.name}.result')}: {first}") from None
            empty = not any(value for name, value in result if name != "raw")
            result.raw = self.raw(first, getattr(result, "text", None))
        if empty and not self.call.allow_empty:
            raise self.empty(first)
        return result

    def raw(self, first: Reply, text: str | None) -> Any:
        """The provider's own reply is an extra, which must not cost a task its text."""
        is_json = self.call.result_format == "json" and "body" in first.document
        source = first if is_json else self.ended
        raw = source.document.get("body")
        if len(source.response.content) + len(text or "") * 4 > MAX_RESULT:
            return None
        try:
            check_result(raw)
        except Unusable:
            return None
        return raw

    def empty(self, reply: Reply, reason: str | None = None) -> NotNow:
        reason = reason or reply.lacks(f"{self.name}.result", self.call.result, **self._extra)
        words = reply.words(self.call.error) or self.ended.words(self.call.error)
        subject = "job" if self.name == "poll" else self.name
        return NotNow(
            f"the {subject} ended without a result{f': {words}' if words else ''}; {reason}, "
            f"and {self.name}.allow_empty is not set: {reply}"
        )

    @property
    def _extra(self) -> dict[str, Any]:
        return {self.name: self.ended.document}
