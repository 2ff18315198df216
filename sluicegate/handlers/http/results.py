"""Collects the result of a job that has ended well: from the poll's reply, a link, or pages."""

import asyncio
from dataclasses import dataclass
from typing import Any

import httpx

from sluicegate.handlers.bodies import TooLarge, Unusable
from sluicegate.handlers.contract import Context, Failed, NoResult, Succeeded
from sluicegate.handlers.fetch import FetchFailed, FetchRefused
from sluicegate.handlers.http.endpoint import Endpoint
from sluicegate.handlers.http.expressions import builds_its_value
from sluicegate.handlers.http.reading import NotNow, ResultReader
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.http.tables import Call, HttpTable
from sluicegate.handlers.http.templates import Values

MAX_PAGES = 10_000

_PAGE_TRIES = 4
_LONGEST_PAGE_WAIT = 10.0


class _JobFailed(Exception):
    """The job seemed to have ended well, but its result is its error."""


@dataclass
class Collector:
    """One attempt at one job's result."""

    table: HttpTable
    endpoint: Endpoint
    reader: ResultReader
    polled: Reply
    values: Values
    ctx: Context

    async def collect(self, status: str) -> Succeeded | Failed | NoResult:
        try:
            first = await self._first_page()
            result = await self._all_pages(first)
            return Succeeded(self.reader.checked(result, first), status)
        except Unusable as error:
            return Failed(str(error), error.code, status)
        except _JobFailed as error:
            return Failed(str(error), None, status)
        except NotNow as error:
            return NoResult(str(error), status, error.cause)
        except (FetchRefused, httpx.InvalidURL) as error:
            return NoResult(f"cannot fetch the result: {error}", status)
        except (FetchFailed, httpx.HTTPError) as error:
            return NoResult(f"cannot fetch the result: {error}", status, error)

    @property
    def _separate_call(self) -> Call:
        poll = self.table.poll
        return Call(method="GET", path=poll.result_path, headers=poll.headers, query=poll.query)

    async def _first_page(self) -> Reply:
        poll, url = self.table.poll, None
        if poll.result_url:
            if not (url := self.polled.link(poll.result_url)):
                raise self.reader.empty(
                    self.polled, self.polled.lacks("poll.result_url", poll.result_url)
                )
        elif not poll.result_path:
            return self.polled
        request = self.endpoint.build(self._separate_call, self.values, url=url)
        return self._delivered(await self.endpoint.follow(request, self.ctx), "the result")

    async def _all_pages(self, first: Reply) -> Any:
        poll, page = self.table.poll, first
        result, size, memory = self.reader.value(first), len(first.response.content), first.memory
        seen: set[str] = set()
        while marker := page.word(poll.next_page, flags=False):
            if marker in seen or len(seen) + 1 >= MAX_PAGES:
                raise Unusable(
                    f"poll.next_page leads in a circle, or past {MAX_PAGES:,} pages: {page}"
                )
            seen.add(marker)
            page = await self._next_page(first, page, marker, len(seen) + 1)
            size, memory = size + len(page.response.content), memory + page.memory
            if size > page.max_bytes or memory > page.max_memory:
                raise TooLarge(
                    f"the result's pages are over max_reply_bytes, which is {page.max_bytes:,}"
                )
            value = self.reader.value(page)
            # A page that is unlike the others may be an error, and must not cut the result short.
            if self.reader.is_empty(value) and self.reader.misfits(page) and not poll.allow_empty:
                raise self.reader.empty(page)
            result = _joined(result, value, marker, own=builds_its_value(poll.result))
        return result

    async def _next_page(self, first: Reply, page: Reply, marker: str, number: int) -> Reply:
        poll = self.table.poll
        if name := poll.page_param:
            call = poll if first is self.polled else self._separate_call
            url = first.response.url
            if call.body is None:
                url = url.copy_set_param(name, marker)
            else:
                call = call.model_copy(update={"body": call.body | {name: "{page}"}})
            request = self.endpoint.build(call, {**self.values, "page": marker}, url=str(url))
        else:
            target = str(page.response.url.join(marker))
            request = self.endpoint.build(self._separate_call, self.values, url=target)
        # Starting again from the first page could meet the provider's rate limit every time.
        for tries_left in reversed(range(_PAGE_TRIES)):
            reply = await self.endpoint.follow(request, self.ctx)
            wait = 1 if reply.retry_after is None else reply.retry_after
            throttled = reply.refusal(self.table.errors) == "throttled"
            if not (throttled and tries_left and wait <= _LONGEST_PAGE_WAIT):
                break
            await asyncio.sleep(wait)
        what = f"page {number} of the result"
        if not (name or "/" in marker or "?" in marker):
            what += " (if poll.next_page picks a token and not a URL, set poll.page_param)"
        return self._delivered(reply, what)

    def _delivered(self, reply: Reply, what: str) -> Reply:
        errors, status = self.table.errors, reply.response.status_code
        refusal = reply.refusal(errors)
        if reply.response.is_success and status != 202 and not refusal:
            return reply
        if refusal in (None, "rejected") and (words := reply.pick(self.table.poll.result_error)):
            raise _JobFailed(f"{reply.excerpt(words)} (HTTP {status})")
        what = f"cannot fetch {what}"
        if refusal == "account_rejected" and not reply.key_sent:
            raise NotNow(f"{what}, since its link has expired or {reply.why_no_key}: {reply}")
        # The poll has just accepted the key, so a plain 403 is about the result, not the account.
        forbidden = status == 403 and not reply.listed(errors)
        if refusal in ("rejected", "lost") or forbidden:
            words = self.polled.words(self.table.poll.error)
            raise NotNow(f"{what}: {reply}" + (f"; the poll said: {words}" if words else ""))
        raise NotNow(f"{what}: {reply}", reply.error(what, errors))


def _joined(first: Any, second: Any, marker: str, *, own: bool, top: bool = True) -> Any:
    """Add a page to the pages before it. `own` says that the expression built the table."""
    if isinstance(first, list) and isinstance(second, list):
        first.extend(second)
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {
            key: _joined(first.get(key), value, marker, own=False, top=own)
            for key, value in second.items()
        }
    if first == marker:  # The link to a page is not part of its content.
        return second
    # In the provider's own tables, each page repeats such text as the job's status.
    if isinstance(first, str) and isinstance(second, str) and (top or first != second):
        return "\n".join(filter(None, [first, second]))
    return first if second is None else second
