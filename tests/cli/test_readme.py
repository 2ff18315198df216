"""The README's examples and the guides', run as they are printed but for the ports."""

import asyncio
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
from openpyxl import load_workbook

from sluicegate.cli.app import app
from sluicegate.model.alerts import ALERT_KINDS
from sluicegate.model.config import Config
from sluicegate.testing import until

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
PRACTICE = "http://127.0.0.1:8250"


def guide(name):
    return (ROOT / f"docs/{name}.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def lines(text):
    """Leave out what differs from run to run: times, ages, the user and the columns' widths."""
    text = re.sub(r"\S+T\S+Z|\S+@\S+|( +[\d.]+m?s?)+s *$", "", text, flags=re.MULTILINE)
    return {" ".join(line.split()) for line in text.splitlines()} - {"..."}


async def follow(cli, page, url):
    """Run a page's sessions, and look for each line that it shows."""
    _, *steps = "".join(blocks(page, "console")).replace(PRACTICE, url).split("$ sluicegate ")
    assert steps
    for step in steps:
        command, *shown = step.splitlines()
        await prints(cli, shlex.split(command), lines("\n".join(shown)))


async def prints(cli, args, expected):
    printed = set()

    async def run():
        nonlocal printed
        outcome = await cli(*args)
        printed = lines(outcome.out + outcome.err)
        # `why` only looks, and a test can ask sooner than the answer has settled.
        return expected <= printed or args[0] != "why"

    try:
        await until(run)
    finally:
        assert expected <= printed, args


@pytest.fixture
async def practice(spawn, free_port):
    url = f"http://127.0.0.1:{(port := free_port())}"
    provider = spawn("practice", "--port", port)
    await provider.prints(url)
    return provider, url


@pytest.mark.slow
async def test_the_first_table_runs(practice, spawn, monkeypatch, tmp_path):
    (provider, url), page = practice, guide("tables")
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    (tmp_path / "sluicegate.toml").write_text(blocks(page, "toml")[0].replace(PRACTICE, url))
    reviews = (f"Lamp,Too dim after {n} days.\n" for n in range(1100))
    (tmp_path / "reviews.csv").write_text("".join(["product,review\n", *reviews]))

    for line in blocks(page, "sh")[0].splitlines():
        assert await spawn(*shlex.split(line, comments=True)[1:]).ended() == 0

    names, *rows = load_workbook(tmp_path / "labels.xlsx").active.values
    assert names[:5] == ("product", "review", "sentiment", "topics", "status")
    assert {row[2] for row in rows} == {"positive", "neutral", "negative"}
    assert await provider.stop(signal.SIGINT) == 0
    assert "Jobs: 1100." in provider.out


async def test_a_provider_is_described_in_toml_and_as_a_class(practice, cli, tmp_path):
    (_, url), page = practice, guide("new-provider")
    toml, code = (blocks(page, kind)[0].replace(PRACTICE, url) for kind in ("toml", "python"))
    (tmp_path / "sluicegate.toml").write_text(f'imports = ["described:Ocr"]\n{toml}')
    (tmp_path / "described.py").write_text(code)

    await follow(cli, page, url)
    await prints(cli, ["try", "ocr:acme", '{"name": "a"}'], {'succeeded: {"name": "a"}'})


@pytest.mark.slow
async def test_the_incident_and_the_first_task_run(
    practice, cli, spawn, free_port, monkeypatch, tmp_path
):
    (provider, url), port = practice, free_port()
    [*_, start], [script] = (blocks(README, kind) for kind in ("sh", "python"))
    _, dev, submit = (shlex.split(line, comments=True)[1:] for line in start.splitlines())
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
    await cli("init")
    file = tmp_path / "sluicegate.toml"
    file.write_text(file.read_text().replace(PRACTICE, url))
    server = spawn(*dev, "--port", port, "--ui-port", free_port(), "--web-port", 0)
    await server.prints("Worker ready")

    await follow(cli, guide("operations"), url)

    assert (await cli(*submit)).status == 0
    python = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=-1)
    printed, _ = await python.communicate()
    assert printed.decode() == "SUCCEEDED {'url': 'https://files.example/17.pdf'}\n"
    assert await provider.stop(signal.SIGINT) == 0
    assert "Jobs: 3." in provider.out


async def test_the_guides_and_init_name_the_practice_providers_own_port(cli, tmp_path):
    await cli("init")
    assert PRACTICE in (tmp_path / "sluicegate.toml").read_text()
    assert PRACTICE in guide("tables")
    assert "default: 8250" in (await cli("practice", "--help")).out


async def test_practice_names_a_port_that_is_taken(spawn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        practice = spawn("practice", "--port", port)
        assert await practice.ended() == 2
    assert f"cannot listen on port {port}" in practice.err


def test_every_command_is_in_the_manual():
    page = (ROOT / "docs/commands.md").read_text()
    assert [each.name for each in app.registered_commands if f"`{each.name}`" not in page] == []


def test_every_setting_and_kind_of_alert_is_in_the_manual():
    assert [
        key for key in Config.model_fields if not re.search(rf"`\[?{key}\b", guide("configuration"))
    ] == []
    assert re.findall(r"^\| `(\w+)` \|", guide("events").partition("| `kind` |")[2], re.M) == [
        *ALERT_KINDS
    ]


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings}
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
