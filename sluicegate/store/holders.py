"""Reading what admission counts for each grant, with the tickets that it has put on pages."""

from collections.abc import Mapping
from datetime import timedelta

from sluicegate.admission.messages import Entry
from sluicegate.admission.packing import Packer
from sluicegate.admission.state import HOLDERS, Holder
from sluicegate.store.blobs import read_page, write_page
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing

_QUERY_TIMEOUT = timedelta(seconds=10)
TICKETS = Packer(dict[str, Entry])


async def file_tickets(deployment: Deployment, page: str, tickets: bytes) -> None:
    await write_page(
        deployment, page, tickets, keep=True, summary="Names a provider's running tasks"
    )


async def read_holders(deployment: Deployment, provider: str) -> dict[str, Holder]:
    """By grant. One whose page has been deleted is left with its `page` set, and no ticket."""
    admission = deployment.admission(provider)
    packed = await admission.query("holders", result_type=bytes, rpc_timeout=_QUERY_TIMEOUT)
    holders = HOLDERS.unpack(packed)
    for page in {holder.page for holder in holders.values()} - {""}:
        with unless_missing():
            _restore(holders, TICKETS.unpack(await read_page(deployment, page)))
    return holders


def _restore(holders: Mapping[str, Holder], entries: Mapping[str, Entry]) -> None:
    for grant in entries.keys() & holders.keys():
        holders[grant].entry, holders[grant].page = entries[grant], ""
