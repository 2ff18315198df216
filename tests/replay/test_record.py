"""The recorder keeps a release's files, and works on this version."""

import subprocess
import sys

import pytest

from tests.replay import record


@pytest.mark.parametrize("kind", ["histories", "stored"])
def test_a_release_is_never_recorded_over(tmp_path, kind):
    kept = tmp_path / kind / record.version() / "plain.task-quick.1.json.gz"
    kept.parent.mkdir(parents=True)
    kept.write_text("released")

    with pytest.raises(SystemExit, match="never replaced"):
        record.main(["--into", str(tmp_path), "plain"])

    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [kept]
    assert kept.read_text() == "released"


@pytest.mark.slow
def test_this_version_can_be_recorded(tmp_path):
    command = [sys.executable, "-m", "tests.replay.record", "--into", tmp_path, "unknown-job"]

    subprocess.run(command, cwd=record.ROOT, check=True)

    histories = record.load(tmp_path / "histories" / record.version())
    types = {record.started(history).workflow_type.name for history in histories}
    kinds = ("Task", "Job", "Confirm")
    assert types == {f"Sluicegate{kind}" for kind in kinds}
