"""Records a user's working folder: the embedded database, and the state of `run` and `submit`.

The database is encrypted, and has ended, running, waiting and erased tasks.
"""

import asyncio
import gzip
import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import temporalio.client
from pydantic_core import to_jsonable_python
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest

from sluicegate import Client, Worker
from sluicegate.embedded import DATABASE, embedded_server
from sluicegate.testing import SimulatedProvider, until
from tests.replay import anonymous, keys
from tests.replay.stage import PATIENCE
from tests.support import write_config

DATA = ".sluicegate"
RUN = "run", "ocr", "--file", "rows.csv", "--out", "out.jsonl", "--text-dir", "texts"
SUBMIT = "submit", "ocr", "--file", "submitted.csv", "--json"

_ROWS = """\
id,name,fail,seconds,account,pages,used,text
1,a,,,,7,5,first
,b,,,,2,,second
3,c,true,,,1,,
4,d,,3600,,3,,
5,e,,,closed,4,,
"""
_SUBMITTED = """\
id,name,tenant,pages,used,text
kept,f,t,7,6,secret
erased,g,t,9,8,secret
"""
_FOR_EVER = timedelta(days=36500)
"""Retention and deadlines go by the clock of whoever opens the database, years from now."""


async def record(folder, stored):
    folder.mkdir()
    (folder / "rows.csv").write_text(_ROWS)
    (folder / "submitted.csv").write_text(_SUBMITTED)
    with SimulatedProvider() as provider:
        config = write_config(folder / "sluicegate.toml", _tables(provider), "sluicegate")
        async with embedded_server(folder / DATA, ui=False) as server:
            client = await Client.connect(server.address, config=config)
            await _keep_for_ever(client, server.address)
            async with Worker(client):
                await _interrupt_a_batch(client, folder, server.address)
                await _submit_and_erase(client, folder, server.address)
            answers = await read_answers(client)

    (stored / "folder.answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    _move_texts(folder)
    for name in ("rows.csv", "out.batch", "out.jsonl"):
        shutil.copy(folder / name, stored / f"batch.{name}")
    for name in ("submitted.csv", "sluicegate.toml"):
        shutil.copy(folder / name, stored / f"folder.{name}")
    for name in (DATABASE, "submitted.db"):
        with closing(sqlite3.connect(folder / DATA / name)) as database:
            database.execute("VACUUM")
        data = anonymous.without_the_servers_host((folder / DATA / name).read_bytes())
        anonymous.check(name, data)
        (stored / f"folder.{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def unpack(stored, folder):
    """Put a recorded folder back together."""
    (folder / DATA).mkdir()
    for file in [*stored.glob("batch.*"), *stored.glob("folder.*")]:
        name = file.name.partition(".")[2]
        if name.endswith(".gz"):
            (folder / DATA / name[:-3]).write_bytes(gzip.decompress(file.read_bytes()))
        else:
            shutil.copy(file, folder / name)


async def read_records(client):
    return {task.id: await client.get(task.id) async for task in client.list()}


async def read_answers(client):
    """What a client says about the deployment, with no worker."""
    by = ["tenant", "provider", "account", "handler", "day"]
    answers = {
        "records": await read_records(client),
        "usage": await client.usage(by=by, since=None),
        "changes": await client.changes(),
    }
    return to_jsonable_python(answers)


async def start_command(folder, address, *arguments, **options):
    variables = keys.VARIABLES | {"TEMPORAL_ADDRESS": address}
    variables["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = sys.executable, "-m", anonymous.__name__, *arguments
    return await asyncio.create_subprocess_exec(
        *command, cwd=folder, env=os.environ | variables, **options
    )


def _tables(provider):
    handler = provider.handler(
        usage={"pages": "params.pages"},
        prices={"usd": {"pages": 0.0015}},
        job_timeout=f"{_FOR_EVER.days // 10}d",
    )
    handler["poll"]["usage"] = {"pages": "body.output.used"}
    accounts = {"k1": {}, "closed": {"concurrency": 0}}
    return {
        "encryption_keys_env": keys.ROTATED,
        "handlers": {"ocr": handler},
        "providers": {"acme": {"accounts": accounts, "pool": ["k1"], "budget": "99 pages/month"}},
    }


async def _keep_for_ever(client, address):
    request = UpdateNamespaceRequest(namespace=client.temporal.namespace)
    request.config.workflow_execution_retention_ttl.FromTimedelta(_FOR_EVER)
    await client.temporal.workflow_service.update_namespace(request)
    await asyncio.sleep(11)  # Nothing shows when the server has refreshed its copy of the setting.
    # This deletes what has outlasted the retention that is set at each start. An overdue round
    # would begin as the database opens, while a new scanner first waits for its hour.
    system = await temporalio.client.Client.connect(address, namespace="temporal-system")
    await system.get_workflow_handle("temporal-sys-history-scanner").terminate()


async def _interrupt_a_batch(client, folder, address):
    """Its rows have succeeded, failed, started and not started."""
    batch = await start_command(folder, address, *RUN)

    async def under_way():
        statuses = sorted([task.status async for task in client.list()])
        return statuses == ["FAILED", "PENDING_SUBMIT", "RUNNING", *["SUCCEEDED"] * 2]

    try:
        await until(under_way, timeout=PATIENCE, interval=0.5)
        await asyncio.sleep(5)  # The batch does not show when it has noted an ending.
    finally:
        batch.send_signal(signal.SIGINT)
        await batch.wait()


async def _submit_and_erase(client, folder, address):
    await client.set_tenants({"t": {"quota": 2, "budget": "50 pages/month"}}, by="ann")
    assert await (await start_command(folder, address, *SUBMIT, "--wait")).wait() == 0
    await client.erase("erased")
    await client.pause("acme", reason="secret", by="bob")

    async def carried_out():
        return all(change.before for change in await client.changes())

    await until(carried_out, timeout=PATIENCE)


def _move_texts(folder):
    """The state knows each text by its absolute path."""
    with closing(sqlite3.connect(folder / "out.batch", isolation_level=None)) as state:
        state.execute("UPDATE texts SET path = replace(path, ?, '/batch')", [str(folder.resolve())])
        state.execute("VACUUM")
    anonymous.check("the batch's state", (folder / "out.batch").read_bytes())
