import re
import signal
from dataclasses import replace

import httpx
import pytest

from sluicegate.cli import demo
from sluicegate.model.config import Config
from sluicegate.model.records import Status
from sluicegate.testing import JobEntry, Log, RequestEntry, until


@pytest.mark.slow
async def test_the_demo_keeps_its_limits_without_a_terminal(spawn, tmp_path, monkeypatch):
    (tmp_path / "sluicegate.toml").write_text("not read by the demo")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "not-used-by-the-demo")
    process = spawn("demo")
    assert await process.ended() == 0, process.out + process.err
    assert "43 of 45 tasks succeeded. Every limit held." in process.out
    assert "2 trial tasks of 7 pages were over its budget" in process.out
    assert "jobs done" in process.err
    assert not (tmp_path / ".sluicegate").exists()


@pytest.mark.slow
async def test_the_demo_fails_when_a_limit_is_not_enforced(cli, monkeypatch):
    def without_limits(ocr, video):
        return Config(handlers={"ocr": ocr.handler("ocr"), "video": video.handler("video")})

    monkeypatch.setattr(demo, "configuration", without_limits)
    monkeypatch.setattr(demo, "BURST", {"video": {"free": 10}})
    outcome = await cli("demo", "--json")
    assert outcome.status == 1
    broken = {limit["name"] for limit in outcome.json["limits"] if not limit["held"]}
    assert "tenant free: jobs at once" in broken


def jobs(count, **labels):
    return [JobEntry(f"j{n}", 0, 1, params={"name": n, **labels}) for n in range(count)]


@pytest.mark.parametrize(
    ("ocr", "video", "check"),
    [
        (Log(submits=[RequestEntry(0)] * 6), Log(), "ocr: submits in any second"),
        (Log(), Log(jobs=[replace(job, api_key="key-1") for job in jobs(3)]), "pool, key-1"),
        (Log(jobs=[replace(*jobs(1, tenant="trial"), usage={"pages": 26})]), Log(), "pages"),
        (Log(jobs=jobs(2, tenant="free")), Log(jobs=jobs(1, tenant="free", name="v")), "free"),
        (Log(), Log(submits=[RequestEntry(11)]), "while paused"),
        (Log(submits=[RequestEntry(1, params={"name": "delayed"})]), Log(), "before its time"),
        (Log(jobs=jobs(2, name="twice")), Log(), "bought for one task"),
    ],
)
def test_each_check_names_its_own_breach(capsys, ocr, video, check):
    story = demo.Story([Status.SUCCEEDED], asked_at=0, paused_at=10, resumed_at=12)
    assert demo.report(story, ocr, video, as_json=False) == 1
    [line] = [line for line in capsys.readouterr().out.splitlines() if "EXCEEDED" in line]
    assert check in line


@pytest.mark.slow
async def test_the_web_demo_is_busy_until_it_is_stopped(spawn):
    process = spawn("demo", "--web")
    await process.prints("Dashboard and API: ")
    [link] = re.findall(r"http://\S+", process.out)

    async with httpx.AsyncClient(follow_redirects=True, trust_env=False, timeout=60) as browser:

        async def troubled():
            page = (await browser.get(link)).text
            shown = ("outcome of 1 submit is unknown", "Longest wait", "had an error", "simulated")
            return all(words in page for words in shown)

        await until(troubled, interval=0.5)
    assert await process.stop(signal.SIGINT) == 0, process.err
