"""Registering the search attributes that tasks are listed by."""

import asyncio
import shlex
from collections.abc import Sequence
from typing import Any

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from sluicegate.model.errors import ConfigError
from sluicegate.store.names import SEARCH_ATTRIBUTES, type_name

Keys = Sequence[SearchAttributeKey[Any]]

_PROPAGATION_TIMEOUT = 30
_CLOUD_DOMAINS = (".tmprl.cloud", ".api.temporal.io")


async def register_search_attributes(temporal: Client) -> None:
    """Returns when they can be used. An operator may have registered them for us."""
    if await _usable(temporal, SEARCH_ATTRIBUTES):
        return
    missing = [key for key in SEARCH_ATTRIBUTES if not await _usable(temporal, [key])]
    if not missing:  # Another worker has just registered them.
        return
    types = {key.name: IndexedValueType.ValueType(key.indexed_value_type) for key in missing}
    request = AddSearchAttributesRequest(namespace=temporal.namespace, search_attributes=types)
    try:
        await temporal.operator_service.add_search_attributes(request)
    except RPCError as error:
        # Another worker that is starting may be registering them too.
        if error.status not in (RPCStatusCode.ALREADY_EXISTS, RPCStatusCode.UNAVAILABLE):
            raise _ask_operator(temporal, missing, error.message) from None
    for _ in range(_PROPAGATION_TIMEOUT * 10):
        if await _usable(temporal, missing) is not False:
            return
        await asyncio.sleep(0.1)
    raise _ask_operator(temporal, missing, "they did not become usable")


async def _usable(temporal: Client, keys: Keys) -> bool | None:
    """None if the server cannot tell, as the time-skipping one."""
    terms = ["WorkflowId = '-'", *(f"{key.name} IS NULL" for key in keys)]
    try:
        await temporal.count_workflows(" AND ".join(terms))
    except RPCError as error:
        if error.status == RPCStatusCode.UNIMPLEMENTED:
            return None
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        return False
    return True


def _ask_operator(temporal: Client, keys: Keys, cause: str) -> ConfigError:
    address = temporal.service_client.config.target_host
    namespace = f"--namespace {shlex.quote(temporal.namespace)}"
    if _is_cloud(address, temporal.service_client.config.tls):
        how = "On Temporal Cloud, add them to the namespace in the web UI, or have its admin run"
        command = f"tcld namespace search-attributes add {namespace}"
        attributes = [f"--search-attribute {key.name}={type_name(key)}" for key in keys]
    else:
        how = "Have an operator run"
        command = f"temporal operator search-attribute create {namespace}"
        attributes = [f"--name {key.name} --type {type_name(key)}" for key in keys]
    return ConfigError(
        f"cannot register the search attributes {', '.join(key.name for key in keys)}"
        f" ({cause}). {how}:\n  {command} {' '.join(attributes)}"
    )


def _is_cloud(address: str, tls: TLSConfig | bool | None) -> bool:
    """A private endpoint has an address of its own, but still names Cloud's host for TLS."""
    hosts = [address.rpartition(":")[0] or address]
    if isinstance(tls, TLSConfig) and tls.domain:
        hosts.append(tls.domain)
    return any(host.lower().endswith(_CLOUD_DOMAINS) for host in hosts)
