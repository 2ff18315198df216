"""No server runs here: a command that connected before it complained would exit with 1."""

import shlex
import socket

import pytest

pytestmark = pytest.mark.usefixtures("no_server")


@pytest.fixture(autouse=True)
def _configured(config_file, provider):
    accounts = {"acme": {"accounts": {"main": {"concurrency": 1}}}}
    config_file({"handlers": {"ocr": provider.handler()}, "providers": accounts})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("submit orc", "the nearest known handler is 'ocr'"),
        ("submit ocr '{broken'", "PARAMS_JSON: not valid JSON"),
        ("submit ocr '{\"a\": NaN}'", "not valid JSON"),
        ("submit ocr --delay 2h --timeout 1h", "timeout"),
        ("submit ocr --delay soon", "'soon' is not a duration"),
        ("submit ocr --at tomorrow", "--at: 'tomorrow' is not a time"),
        ("submit ocr --account mian", "'main'"),
        ("submit ocr --id ''", "id: must be printable"),
        ("submit ocr --metadata 3", "metadata"),
        ("submit ocr '{}' --file rows.jsonl", "come from its rows"),
        ("submit ocr --file missing.jsonl", "missing.jsonl"),
        ("submit ocr --encoding latin-1", "needs --file"),
        ("submit translate", "unknown handler 'translate'; the choices are 'ocr'"),
        ('submit ocr \'{"url": "./sluicegate.toml"}\'', "names a local file"),
        ('try ocr \'{"doc": {"path": "sluicegate.toml"}}\'', "names a local file"),
        ("submit ocr --dir . --glob '*.toml'", "no file matches"),
        ('submit ocr \'{"a": {"$file": "b"}}\'', "needs a folder that the workers share"),
        ("run ocr --out o.csv", "--file, or a folder with --dir"),
        ("run ocr --out o.csv --dir .  --glob '*.pdf'", "no file matches"),
        ("run ocr --out o.csv --dir .  --glob /etc", "write a pattern"),
        ("run ocr --out o.csv --dir . --text-dir .", "would take the texts for input"),
        ("run ocr --out o.csv --file a.csv --glob '*'", "--glob goes with --dir"),
        ("run ocr --out o.csv --file a.csv --map url", "PARAMETER=COLUMN"),
        ("run ocr --out o.csv --file a.csv --no-header", "--columns names every column"),
        ("run ocr --out o.csv --file a.csv --separator ';;'", "one character"),
        ("list --status FIALED", "'FAILED'"),
        ("cancel a b\udcff", "not UTF-8"),
        ("list --since lately", "not a duration"),
        ("list --ended-since 10", "--ended-since: '10' needs a unit"),
        ("erase --tenant a --tenant b --yes", "--tenant: give it only once"),
        ("usage --since 7", "--since: '7' needs a unit"),
        ("submit ocr --delay 10", "--delay: '10' needs a unit"),
        ("submit ocr --timeout 10", "--timeout: '10' needs a unit"),
        ("submit ocr --usage '1,5 pages'", "--usage: '1,5' is ambiguous"),
        ("try ocr --timeout 10", "--timeout: '10' needs a unit"),
        ("run ocr --out o.csv --file a.csv --timeout 10", "--timeout: '10' needs a unit"),
        ("run ocr --out o.csv --file a.csv --max-usage 5", "--max-usage: '5' is not an amount and"),
        ("top --interval 5", "--interval: '5' needs a unit"),
        ("cancel", "either the ids of tasks, or filters"),
        ("cancel a --tenant t1", "either the ids of tasks, or filters"),
        ("cancel --tenant '' --yes", "--tenant: it is empty"),
        ("cancel --status succeeded", "cannot be canceled"),
        ("retry --status failed,submit_unknown --yes", "--may-pay-twice"),
        ("resolve a", "--job-id"),
        ("resolve --job-id j1 --tenant t", "the id of one task"),
        ("resolve --no-job --status failed", "cannot be resolved"),
        ("resolve a --job-id j1 --no-job", "--job-id"),
        ("resolve a --job-id ''", "--job-id"),
        ("pause acme --for 0", "longer than 0"),
        ("pause acme --for 10", "unit"),
        ("limit budget tenant t1 500/day", "needs a unit"),
        ("limit tenant t1 2.5", "whole number"),
        ("change a", "a new priority, account or handler"),
        ("resolve a b --job-id j1", "the id of one task"),
        ("limit rate acme 0/s", "admits nothing"),
        ("limit rate acme", "--reset"),
        ("limit tenant t1 3 --reset", "--reset"),
        ("top --interval 0", "at least"),
        ("-c missing.toml status", "missing.toml"),
        ("status -c missing.toml", "missing.toml"),
        ("limit -c missing.toml tenant t1 1", "missing.toml"),
        ("-c missing.toml status -c later.toml", "later.toml"),
    ],
)
async def test_bad_input_is_named_before_connecting(cli, line, cause):
    outcome = await cli(*shlex.split(line))
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
    assert outcome.err.count("\n") == 1


async def test_oversized_parameters_on_standard_input_are_refused(cli):
    outcome = await cli("submit", "ocr", "-", input='{"a": "' + "x" * 300_000 + '"}')
    assert outcome.status == 2
    assert "256 KiB" in outcome.err


async def test_toml_that_is_nested_without_end_gets_one_line(cli, tmp_path):
    (tmp_path / "deep.toml").write_text("a = " + "[" * 100_000 + "]" * 100_000)
    outcome = await cli("status", "-c", "deep.toml")
    assert outcome.status == 2
    assert outcome.err == "error: deep.toml: its values are nested too deeply\n"


async def test_an_unreachable_server_is_named(cli, no_server):
    outcome = await cli("submit", "ocr")
    assert outcome.status == 1
    assert no_server in outcome.err


@pytest.mark.parametrize("command", ["worker", "dev", "check"])
async def test_a_missing_key_variable_is_named(cli, config_file, provider, command, tmp_path):
    config_file({"handlers": {"ocr": provider.handler(api_key_env="UNSET_ACME_KEY")}})
    outcome = await cli(command)
    assert outcome.status == 2
    assert "UNSET_ACME_KEY" in outcome.err
    assert not (tmp_path / ".sluicegate").exists()


@pytest.mark.parametrize("option", ["dev --port", "worker --metrics-port"])
async def test_a_busy_port_is_named(cli, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = await cli(*option.split(), port)
    assert outcome.status == 2
    assert str(port) in outcome.err
