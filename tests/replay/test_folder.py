"""A working folder that a release left must open: its database, batch and submitted rows."""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic_core import to_jsonable_python

from sluicegate import Client, ConfigError, TaskNotFound, Unavailable, Worker
from sluicegate.batch.state import open_state
from sluicegate.embedded import embedded_server
from sluicegate.testing import until
from tests.replay import keys
from tests.replay.folder import DATA, RUN, SUBMIT, read_answers, read_records, start_command, unpack
from tests.replay.record import STORED
from tests.replay.recordings import cut_to, releases

SINCE_0_2 = releases(STORED, since="0.2.0")


async def output_of(folder, address, *arguments):
    command = await start_command(folder, address, *arguments, stdout=asyncio.subprocess.PIPE)
    output, _ = await command.communicate()
    assert command.returncode == 0
    return [json.loads(line) for line in output.splitlines()]


async def journal_is_filled(client):
    with suppress(Unavailable):
        return await client.usage(since=None)


@SINCE_0_2
@pytest.mark.slow
async def test_the_database_gives_the_same_answers_and_no_row_is_paid_for_again(
    folder, tmp_path, monkeypatch
):
    unpack(folder, tmp_path)
    config = tmp_path / "sluicegate.toml"
    then = json.loads((tmp_path / "answers.json").read_text())

    async with embedded_server(tmp_path / DATA, ui=False, sync=False) as server:
        monkeypatch.setenv(keys.ROTATED, keys.OLD_KEY)
        with pytest.raises(ConfigError, match="add that key"):
            await Client.connect(server.address, config=config)
        monkeypatch.setenv(keys.ROTATED, keys.NEW_KEY)
        client = await Client.connect(server.address, config=config)

        with pytest.raises(Unavailable, match="no worker of this release"):
            await client.usage()
        records = await read_records(client)  # before a worker goes on with the unfinished tasks
        async with Worker(client):
            await until(lambda: journal_is_filled(client), timeout=90)
        now = await read_answers(client) | {"records": to_jsonable_python(records)}
        assert cut_to(now, then) == then
        assert {kind: len(each) for kind, each in now.items()} == {
            "records": 6,
            "usage": 2,
            "changes": 2,
        }
        assert (await client.get("kept")).result["text"] == "secret"
        # 8 of these pages are known only from the receipt of the erased task.
        (used,) = await client.usage(tenant="t", since=None)
        assert used.usage == {"pages": 14, "tasks": 2, "usd": Decimal("0.021")}

        submitted, (plan,) = await asyncio.gather(
            output_of(tmp_path, server.address, *SUBMIT),
            output_of(tmp_path, server.address, *RUN, "--dry-run", "--json"),
        )
        assert [(row["id"], row["created"]) for row in submitted] == [
            ("kept", False),
            ("erased", False),
        ]
        with pytest.raises(TaskNotFound):
            await client.get("erased")

    needs = {need: plan[need] for need in ("done", "unfinished", "new", "changed", "removed")}
    assert needs == {"done": 3, "unfinished": 2, "new": 0, "changed": 0, "removed": 0}


@SINCE_0_2
def test_a_batch_remembers_its_usage_accounts_and_texts(folder, tmp_path):
    unpack(folder, tmp_path)

    with open_state(tmp_path / "out.batch") as state:
        ids = {key: row.row_id for key, row in state.tasks().items()}
        pages = {ids[key]: usage["pages"] for key, usage in state.usage().items()}
        ran_with = {id: state.ran_with(key) for key, id in ids.items()}
        texts = {ids[text.key]: path for path, text in state.texts().items()}

    assert pages == {"1": 5, None: 2, "3": 1, "4": 3, "5": 4}
    assert (ran_with["1"], ran_with["5"]) == ({"handler": "ocr", "account": "k1"}, {})
    assert (set(texts), texts["1"]) == ({"1", None}, "/batch/texts/1.txt")
