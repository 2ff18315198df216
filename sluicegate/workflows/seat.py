"""A task's side of admission: its ticket, its grants, and its mail.

Mail leaves through a local activity, so it may go out from a workflow task that then fails and
runs again, having seen more. Hence signals only fill an inbox here, a ticket is never used twice,
and withdrawing frees no slot: only a grant that the task has in hand is ever given back.
"""

from collections.abc import Callable

from temporalio import workflow

from sluicegate.admission.messages import (
    Ask,
    Entry,
    Grant,
    Message,
    Refusal,
    Release,
    Settle,
    Ticket,
    Withdraw,
)
from sluicegate.workflows.common import post, wait_until


class Seat:
    def __init__(self, ticket: Ticket) -> None:
        self.provider = ""
        self.ticket = ticket
        """The one that is in line, or else the next to be."""
        self.in_line = False
        self.mail: list[Message] = []
        """Sent before the next wait, so that what belongs together arrives together."""
        self._grants: dict[str, Grant] = {}
        self._seen: set[str] = set()
        self._refusals: dict[Ticket, Refusal] = {}

    def receive(self, notice: Grant | Refusal) -> None:
        if isinstance(notice, Refusal):
            self._refusals[notice.ticket] = notice
        # A grant for an earlier life of the task may belong to its job workflow by now.
        elif notice.entry.ticket.created == self.ticket.created and notice.id not in self._seen:
            self._seen.add(notice.id)
            self._grants[notice.id] = notice

    async def ask(
        self, entry: Entry, most: int | None, give_up: Callable[[], object], until: float | None
    ) -> Grant | Refusal | None:
        """Stand in line until answered, or until there is cause to leave it."""

        def answer() -> Grant | Refusal | None:
            granted = (grant for grant in self._grants.values() if grant.entry == entry)
            return next(granted, self._refusals.get(entry.ticket))

        if not self.in_line:
            self.in_line = True
            self.mail.append(Ask(entry, most))
        await self.wait(lambda: answer() or give_up(), until, "Until the deadline")
        result = None if give_up() else answer()
        if isinstance(result, Grant):
            del self._grants[result.id]
        elif not isinstance(answer(), Refusal):
            self.mail.append(Withdraw(entry))
        self._next_ticket()
        return result

    async def wait(
        self, condition: Callable[[], object], until: float | None = None, summary: str = ""
    ) -> None:
        """Wait for the condition or the time, meanwhile sending mail and returning stray grants."""
        while not condition() and (until is None or workflow.time() < until):
            if self.mail or self._strays():
                await self.flush()
            else:
                await wait_until(lambda: condition() or self._strays(), until, summary)

    async def flush(self) -> None:
        while self.mail or self._strays():
            self.return_strays()
            mail, self.mail = self.mail, []
            await post(self.provider, mail)

    def return_strays(self) -> None:
        """Call it before asking too: a workflow task that failed may have returned them already."""
        for grant in self._strays():
            if self._grants.pop(grant).entry.ticket == self.ticket:
                self._next_ticket()
            self.mail += [Settle(grant), Release(grant)]

    def _next_ticket(self) -> None:
        self.ticket, self.in_line = self.ticket._replace(attempt=self.ticket.attempt + 1), False

    def _strays(self) -> list[str]:
        """Also a grant for the next ticket: a workflow task that failed may have asked for it."""
        wanted = self.ticket.attempt if self.in_line else self.ticket.attempt + 1
        return [id for id, grant in self._grants.items() if grant.entry.ticket.attempt < wanted]
