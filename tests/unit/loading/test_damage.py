"""Each file of a recording is deleted, and cut at seeded points. What survives is reported, and nothing is made up."""

import base64
import io
import json
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from random import Random

import msgspec
import pytest
from click.testing import CliRunner
from damaging import check_each_file, report_of
from helpers import SAMPLES

import distdebug
from distdebug.cli import main
from distdebug.loading import archives
from distdebug.recording import events as ev

NAMES = ["format-1", "format-1-record-hang", "format-2-record-hang"]
NAMES += [f"format-1-{name}.zip" for name in ("crash", "exit", "killed", "stuck", "recorded", "cells", "wait-cycle")]
NAMES += [f"format-2-{name}.zip" for name in ("crash", "drift", "hang", "watched")]
LOST_PEER = ev.Error(
    "RuntimeError",
    "[gloo/transport/tcp/pair.cc:553] Connection closed by peer",
    (ev.Frame("torch/distributed/distributed_c10d.py", 1, "barrier"),),
)


def unpacked(name):
    job = distdebug.load(SAMPLES / name)
    return Path(shutil.copytree(job.path, "sample"))


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_with_any_file_cut_or_deleted(name):
    check_each_file(unpacked(name), Random(name))


@pytest.mark.parametrize("name", ["format-1-crash.zip", "format-2-crash.zip"])
@pytest.mark.parametrize("lost", ["the launcher's file", "the rank's file", "half of its last record"])
def test_a_crash_is_found_in_whichever_file_still_has_it(name, lost):
    folder = unpacked(name)
    (whole,) = distdebug.load(folder).report().findings
    file = folder / ("launcher.jsonl" if "launcher" in lost else f"rank{whole.ranks[0]}.jsonl")
    if "half" in lost:
        file.write_bytes(file.read_bytes()[:-20])
    else:
        file.unlink()
    code, report, _ = report_of(folder)
    (finding,) = report["findings"]
    assert (code, report["status"], finding["ranks"], finding["summary"]) == (1, "failed", whole.ranks, whole.summary)
    assert finding["locations"][0]["line"] == whole.locations[0].line


@pytest.mark.parametrize(
    ("end", "code", "headline"),
    [
        (ev.Finished(0, ""), 0, "The ranks that were recorded finished."),
        (ev.Failed(0, LOST_PEER), 1, "The run failed, and the ranks"),
        (None, 0, "The recording stops before the end of the run."),
    ],
)
def test_a_cluster_job_of_which_one_rank_was_recorded(end, code, headline):
    Path("run").mkdir()
    manifest = {"format": 2, "nproc": 2, "target": "train.py", "created": 0, "source": "record"}
    Path("run/distdebug.json").write_text(json.dumps(manifest))
    events = [ev.Started(1, "2.13"), *filter(None, [end])]
    Path("run/rank0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(events))
    exit_code, report, text = report_of("run")
    assert (exit_code, report["findings"]) == (code, []) and headline in text and "no record of rank 1" in text


def test_an_export_of_a_damaged_recording_is_still_known_to_be_damaged():
    file = unpacked("format-1") / "rank2.jsonl"
    file.write_bytes(file.read_bytes()[:3000])
    job = distdebug.load("sample")
    assert "rank2.jsonl is cut short" in str(job.report())
    assert distdebug.load(job.export("copy.zip")).report() == job.report()


def bomb(method=zipfile.ZIP_DEFLATED, megabytes=40, name="rank0.jsonl"):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        archive.write(SAMPLES / "format-1" / "distdebug.json", "distdebug.json")
        archive.writestr(name, b'{"event":"Resumed","t":1}\n' * (megabytes * 2**20 // 26))
    return data.getvalue()


def test_a_notebook_that_expands_too_far_is_refused_within_a_gigabyte():
    cell = {"source": f'b64decode("{base64.b64encode(bomb()).decode()}")', "metadata": {"tags": [archives.TAG]}}
    Path("repro.ipynb").write_text(json.dumps({"cells": [cell]}))
    done = subprocess.run(
        [sys.executable, "-m", "distdebug", "report", "repro.ipynb"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "of events, over the limit of 50 times" in done.stderr


def test_segments_count_towards_that_limit():
    Path("run.zip").write_bytes(bomb(megabytes=20, name="rank0.jsonl.1"))
    with pytest.raises(distdebug.UsageError, match="over the limit of 50 times"):
        distdebug.load("run.zip")


def test_a_zip_is_refused_if_unpacking_it_could_take_any_amount_of_memory():
    Path("run.zip").write_bytes(bomb(zipfile.ZIP_BZIP2, 0))
    result = CliRunner().invoke(main, ["report", "run.zip"])
    assert result.exit_code == 2 and "unzip it first" in result.output
