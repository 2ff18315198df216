import re
import shlex
import shutil
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import httpx
import pytest
from openpyxl import load_workbook

from examples.tesseract import read_pages
from examples.tesseract.make_scans import make_scans
from sluicegate.testing import until

EXAMPLE = Path(read_pages.__file__).parent
GUIDE = (EXAMPLE.parents[1] / "docs/ocr.md").read_text()
ROWS = 6

pytestmark = pytest.mark.skipif(not shutil.which("tesseract"), reason="needs the tesseract program")


@pytest.fixture
def service(spawn_service):
    return spawn_service(
        [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLE, "service:app", "--fd"]
    )


@pytest.fixture
def config(service):
    return (EXAMPLE / "sluicegate.toml").read_text().replace("http://127.0.0.1:8750", service)


async def test_generated_pages_are_read(config, deploy, capsys):
    await read_pages.main(await deploy(config))
    assert capsys.readouterr().out.splitlines() == read_pages.PAGES


@pytest.mark.parametrize("source", ["--file", "--dir"])
@pytest.mark.slow
async def test_the_guides_command_is_interrupted_and_resumed_with_no_second_job(
    service, config, tmp_path, source
):
    (tmp_path / "sluicegate.toml").write_text(config)
    make_scans(tmp_path, ROWS)
    [line] = re.findall(rf"^\$ (sluicegate run tesseract {source} .*)", GUIDE, re.MULTILINE)
    words = shlex.split(line)
    out = tmp_path / words[words.index("--out") + 1]

    def jobs():
        return len(httpx.get(f"{service}/jobs", timeout=60).json())

    async def run(interrupt):
        command = [sys.executable, "-m", *words]
        process = subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL)  # noqa: ASYNC220
        try:
            if interrupt:
                await until(lambda: process.poll() is not None or jobs(), timeout=80)
                process.send_signal(signal.SIGINT)
            await until(lambda: process.poll() is not None, timeout=80)
        finally:
            process.kill()
        header, *rows = load_workbook(out).active.values
        return process.wait(), [dict(zip(header, row, strict=True)) for row in rows]

    status, rows = await run(interrupt=True)
    assert status == 130
    assert {row["status"] for row in rows} != {"SUCCEEDED"}
    status, rows = await run(interrupt=False)

    expected = [f"Invoice {4201 + n} is due" for n in range(ROWS)]
    assert (status, [row["text"] for row in rows], jobs()) == (0, expected, ROWS)
    if source == "--file":
        first = ["001", "Müller & Söhne", datetime(2030, 1, 2), "scans/reçu 001.png", "SUCCEEDED"]
        assert list(rows[0].values())[:5] == first
    else:
        assert (tmp_path / "texts/reçu 001.txt").read_text() == expected[0]
