"""The README's examples and the tutorial, run as they are printed but for the ports."""

import asyncio
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

from openpyxl import load_workbook

from sluicegate.cli.app import app
from sluicegate.testing import until

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
PRACTICE = "http://127.0.0.1:8250"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def lines(text):
    """Leave out what differs from run to run: times, ages, the user and the columns' widths."""
    text = re.sub(r"\S+T\S+Z|\S+@\S+|( +[\d.]+m?s?)+s *$", "", text, flags=re.MULTILINE)
    return {" ".join(line.split()) for line in text.splitlines()} - {"..."}


async def test_the_first_table_runs(spawn, free_port, monkeypatch, tmp_path):
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    url = f"http://127.0.0.1:{(port := free_port())}"
    (tmp_path / "sluicegate.toml").write_text(blocks(README, "toml")[0].replace(PRACTICE, url))
    reviews = (f"Lamp,Too dim after {n} days.\n" for n in range(1100))
    (tmp_path / "reviews.csv").write_text("".join(["product,review\n", *reviews]))
    provider = spawn("practice", "--port", port)
    await provider.prints(url)

    for line in blocks(README, "sh")[1].splitlines():
        assert await spawn(*shlex.split(line, comments=True)[1:]).ended() == 0

    names, *rows = load_workbook(tmp_path / "labels.xlsx").active.values
    assert names[:5] == ("product", "review", "sentiment", "topics", "status")
    assert {row[2] for row in rows} == {"positive", "neutral", "negative"}
    assert await provider.stop(signal.SIGINT) == 0
    assert "Jobs: 1100." in provider.out


async def test_the_tutorial_and_the_first_task_run(cli, spawn, free_port, monkeypatch, tmp_path):
    [_, toml], [*_, start], [script] = (blocks(README, kind) for kind in ("toml", "sh", "python"))
    practice, dev, submit = (shlex.split(line, comments=True)[1:] for line in start.splitlines())
    port, provider_port = free_port(), free_port()
    url = f"http://127.0.0.1:{provider_port}"
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
    (tmp_path / "sluicegate.toml").write_text(toml.replace(PRACTICE, url))
    (tmp_path / "scans.csv").write_text(*blocks(TUTORIAL, "csv"))
    provider = spawn(*practice, "--port", provider_port)
    server = spawn(*dev, "--port", port, "--ui-port", free_port(), "--web-port", 0)
    await provider.prints(url)
    await server.prints("Worker ready")

    async def check(command, *shown):
        args, expected = shlex.split(command), lines("\n".join(shown).replace(PRACTICE, url))
        printed = set()

        async def run():
            nonlocal printed
            outcome = await cli(*args)
            printed = lines(outcome.out + outcome.err)
            # These only look, and a test can ask sooner than the answer has settled.
            return expected <= printed or args[0] not in ("why", "status", "usage", "changes")

        try:
            await until(run)
        finally:
            assert expected <= printed, command

    _, *steps = "".join(blocks(TUTORIAL, "console")).split("$ sluicegate ")
    assert steps
    for step in steps:
        await check(*step.splitlines())

    assert (await cli(*submit)).status == 0
    python = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=-1)
    printed, _ = await python.communicate()
    assert printed.decode() == "SUCCEEDED {'url': 'https://files.example/17.pdf'}\n"
    assert await provider.stop(signal.SIGINT) == 0
    assert re.search("`(Job j5: .*?)`", TUTORIAL)[1] in provider.out
    assert "Jobs: 10." in provider.out  # The tutorial's eight, and the README's two.


async def test_the_readme_and_init_name_the_practice_providers_own_port(cli, tmp_path):
    await cli("init")
    assert PRACTICE in (tmp_path / "sluicegate.toml").read_text()
    assert PRACTICE in README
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
