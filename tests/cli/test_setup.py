import re
from importlib import metadata

import pytest

from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.store.encryption import key_id


async def test_init_writes_a_file_that_check_accepts(cli, temporal_server, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
    assert (await cli("init")).status == 0
    [report] = (await cli("check", "--json")).lines
    assert report["ok"]
    assert report["providers"] == "acme (5/s, 10 at once)"
    assert temporal_server.address in report["temporal"]
    assert "none answers" in report["worker"]


async def test_the_starters_commented_settings_are_valid_too(cli, tmp_path):
    await cli("init", "-c", "other.toml")
    text = (tmp_path / "other.toml").read_text()
    config = Config.parse(re.sub(r"(?m)^# (?!imports)(?=\[|\w+ = )", "", text))
    assert config.tenants["big-customer"].weight == 2
    assert Catalog(config).handlers["ocr"].api_key_env == "ACME_KEY"


async def test_init_never_overwrites(cli, tmp_path):
    (tmp_path / "sluicegate.toml").write_text("# mine")
    assert (await cli("init")).status == 2
    assert (tmp_path / "sluicegate.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "sluicegate init"),
        ("[providers.acme]\nrat = '5/s'", "providers.acme.rat: unknown key"),
        ("[providers.acme]\nrate = '0/s'", "admits nothing"),
    ],
)
async def test_check_names_the_fault_of_a_file(cli, tmp_path, text, cause):
    if text:
        (tmp_path / "sluicegate.toml").write_text(text)
    outcome = await cli("check", "--json")
    assert (outcome.status, outcome.json["ok"]) == (2, False)
    assert cause in outcome.json["error"]


async def test_check_minds_a_missing_server_only_if_one_is_configured(cli, no_server, monkeypatch):
    await cli("init")
    assert (await cli("check")).status == 1

    # The real default address may hold the developer's own server.
    monkeypatch.setattr("sluicegate.cli.check.connection_settings", dict)
    outcome = await cli("check")
    assert outcome.status == 0
    assert "bring their own" in outcome.out


async def test_version_is_that_of_the_installed_package(cli):
    outcome = await cli("--version")
    assert (outcome.status, outcome.out) == (0, f"sluicegate {metadata.version('sluicegate')}\n")


async def test_keygen_gives_a_program_a_new_key_and_its_id(cli):
    [first], [second] = [(await cli("keygen", "--json")).lines for _ in range(2)]
    assert first == {"key": first["key"], "id": key_id(first["key"])}
    assert first["key"] != second["key"]
