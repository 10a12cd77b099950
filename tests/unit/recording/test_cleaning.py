"""`distdebug clean` and the jobs of other nodes, which it can know only by their files."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import SAMPLES

from distdebug.cli import main


def from_another_node(sample, *, without):
    folder = Path(shutil.copytree(SAMPLES / sample, "runs/job", copy_function=shutil.copyfile))
    manifest = folder / "distdebug.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"host": "another-node"}))
    for file in folder.glob("*.jsonl"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if json.loads(line)["event"] not in without))
    return folder


def clean():
    return CliRunner().invoke(main, ["clean", "runs"]).output


@pytest.mark.parametrize("is_open", [True, False])
def test_a_launched_job_is_kept_until_its_launcher_has_closed_it(is_open):
    folder = from_another_node("format-1", without=["Closed"] * is_open)
    assert ("may still be open on another-node" in clean()) == folder.exists() == is_open


def test_recorded_ranks_that_have_not_ended_are_kept_until_they_have_been_silent_for_a_day():
    folder = from_another_node("format-2-record-hang/attempt-a74f5b-0", without=["Finished", "Failed", "Stopped"])
    for fault in folder.glob("*.fault"):
        fault.unlink()
    for hours, kept in ((1, True), (25, False)):
        for file in folder.iterdir():
            os.utime(file, (time.time() - 3600 * hours,) * 2)
        assert ("may still be running" in clean()) == folder.exists() == kept


def test_clean_says_why_it_found_nothing():
    assert "no recording directly inside runs" in clean()
    shutil.copytree(SAMPLES / "format-1", "runs")
    assert "runs is itself a recording" in clean() and Path("runs/rank0.jsonl").exists()
