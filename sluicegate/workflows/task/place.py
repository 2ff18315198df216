"""A task's place in admission's line: its ticket, the answers to it, and its outgoing mail.

Mail leaves through a local activity, so it may go out from a workflow task that then fails and
runs again, having seen more. Hence signals are only collected here, a ticket is never used twice,
and withdrawing frees no slot: only a grant that the task has in hand is ever given back.
"""

from sluicegate.admission.messages import (
    Entry,
    Grant,
    Message,
    Refusal,
    Release,
    Settle,
    Ticket,
    Withdraw,
)


class Place:
    def __init__(self, ticket: Ticket) -> None:
        self.provider = ""
        self.ticket = ticket
        """The one that is in line, or else the next to be."""
        self.entry: Entry | None = None
        """Set while the task stands in line."""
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

    @property
    def answer(self) -> Grant | Refusal | None:
        granted = (grant for grant in self._grants.values() if grant.entry == self.entry)
        return next(granted, self._refusals.get(self.ticket))

    def take_grant(self) -> Grant:
        grant = self.answer
        assert isinstance(grant, Grant)
        del self._grants[grant.id]
        self._next_ticket()
        return grant

    def leave(self) -> None:
        """Leave the line without a grant."""
        if self.entry and not isinstance(self.answer, Refusal):
            self.mail.append(Withdraw(self.entry))
        self._next_ticket()

    @property
    def has_mail(self) -> bool:
        return bool(self.mail or self._strays())

    def take_mail(self) -> list[Message]:
        self.return_strays()
        mail, self.mail = self.mail, []
        return mail

    def return_strays(self) -> None:
        """Give back the grants that the task no longer waits for.

        Call it before asking too, since a workflow task that failed may have returned them already.
        """
        for grant in self._strays():
            ticket = self._grants.pop(grant).entry.ticket
            if ticket.attempt == self.ticket.attempt and not self.entry:
                self._next_ticket()
            self.mail += [Settle(grant), Release(grant)]

    def _next_ticket(self) -> None:
        self.ticket, self.entry = self.ticket._replace(attempt=self.ticket.attempt + 1), None

    def _strays(self) -> list[str]:
        """Also a grant for the next ticket: a workflow task that failed may have asked for it."""
        wanted = self.ticket.attempt if self.entry else self.ticket.attempt + 1
        return [
            id
            for id, grant in self._grants.items()
            if grant.entry.ticket.attempt < wanted or self._planned_otherwise(grant.entry)
        ]

    def _planned_otherwise(self, entry: Entry) -> bool:
        """A check that ran twice, on workers whose files differ, has asked in two ways."""
        if self.entry is None or entry.ticket.attempt != self.ticket.attempt:
            return False
        ours = self.entry.ticket.cost, self.entry.lane.account
        return (entry.ticket.cost, entry.lane.account) != ours
