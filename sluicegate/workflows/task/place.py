"""A task's place in admission's line: its ticket, the answers to it, and its outgoing mail.

Mail leaves through a local activity, so it may go out from a workflow task that then fails and
runs again, having seen more. Hence signals are only collected here, a ticket is never used twice,
and withdrawing frees no slot: only a grant that the task has in hand is ever given back.
"""

from sluicegate.admission.fit import LOOKAHEAD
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
        self._is_copy = False
        self._grants: dict[str, Grant] = {}
        self._givers: dict[str, str] = {}
        """The provider of every grant that has come. A task that has moved hears from two."""
        self._returns: dict[str, list[Message]] = {}
        self._refusals: dict[Ticket, Refusal] = {}

    def granted(self, grant: Grant, provider: str) -> None:
        if grant.id not in self._givers:
            self._givers[grant.id] = provider
            self._grants[grant.id] = grant

    def has_taken(self, *grants: str, provider: str) -> None:
        """An earlier run took these, so one that comes again must not be given back."""
        self.provider = provider
        self._givers |= dict.fromkeys(grants, provider)

    def refused(self, refusal: Refusal) -> None:
        self._refusals[refusal.ticket] = refusal

    @property
    def answer(self) -> Grant | Refusal | None:
        granted = (grant for grant in self._grants.values() if grant.entry == self.entry)
        return next(granted, self._refusals.get(self.ticket))

    def take_grant(self) -> Grant:
        grant = self.answer
        assert isinstance(grant, Grant)
        del self._grants[grant.id]
        self.next_ticket()
        return grant

    def leave(self) -> None:
        """Leave the line without a grant."""
        if self.entry and not isinstance(self.answer, Refusal):
            self.mail.append(Withdraw(self.entry))
        self.next_ticket()

    def abandon(self) -> None:
        """After a reset, which delivers old grants again though their jobs may be running.

        So nothing is given back from now on, and the audit frees what was never used.
        """
        self._is_copy, self.mail, self._returns = True, [], {}

    @property
    def has_mail(self) -> bool:
        return bool(self.mail or self._returns or self._strays())

    def take_mail(self) -> tuple[str, list[Message]]:
        """A provider, and all the mail for it."""
        self.return_strays()
        provider = next(iter(self._returns), self.provider)
        mail = self._returns.pop(provider, [])
        if provider == self.provider:
            mail, self.mail = self.mail + mail, []
        return provider, mail

    def return_strays(self) -> None:
        """Give back the grants that the task no longer waits for.

        Call it before asking too, since a workflow task that failed may have returned them already.
        """
        for id in self._strays():
            ticket, ours = self._grants.pop(id).entry.ticket, self.ticket
            if (ticket.created, ticket.attempt) == (ours.created, ours.attempt) and not self.entry:
                self.next_ticket()
            self._returns.setdefault(self._givers[id], []).extend([Settle(id), Release(id)])

    def next_ticket(self) -> None:
        self.ticket, self.entry = self.ticket._replace(attempt=self.ticket.attempt + 1), None

    def _strays(self) -> list[str]:
        grants = {} if self._is_copy else self._grants
        return [id for id, grant in grants.items() if self._is_stray(grant)]

    def _is_stray(self, grant: Grant) -> bool:
        ticket = grant.entry.ticket
        if ticket.created != self.ticket.created:
            # One that was made before this life began may hold the slot of an earlier life's job.
            made_after = grant.term.not_before - LOOKAHEAD
            return made_after * 1000 > self.ticket.created > ticket.created
        # The next ticket counts too: a workflow task that failed may have asked for it.
        wanted = self.ticket.attempt if self.entry else self.ticket.attempt + 1
        return ticket.attempt < wanted or self._planned_otherwise(grant.entry)

    def _planned_otherwise(self, entry: Entry) -> bool:
        """A check that ran twice, on workers whose files differ, has asked in two ways."""
        if self.entry is None or entry.ticket.attempt != self.ticket.attempt:
            return False
        ours = self.entry.ticket.cost, self.entry.lane.account
        return (entry.ticket.cost, entry.lane.account) != ours
