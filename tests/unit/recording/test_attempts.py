"""The folders that `distdebug record` makes for each start of a job, from made-up ranks."""

import shutil
from pathlib import Path

from made_up import write_recorded_rank

import distdebug
from distdebug.recording import attempts
from distdebug.recording import events as ev


def test_a_rank_does_not_join_an_old_attempt_that_lacks_it():
    old = write_recorded_rank("out", 0)
    new = [attempts.claim(Path("out"), rank, 2, "train.py").path for rank in (1, 0)]
    assert new[0] == new[1] != old.path


def test_runs_with_one_name_are_not_merged_in_a_folder_or_a_zip():
    for day, t, ending in (("mon", 1.0, ev.Failed(0, ev.Error("KeyError", "", ()))), ("tue", 2.0, ev.Finished(0))):
        for rank in (0, 1):
            write_recorded_rank(f"runs/{day}/node{rank}", rank, ending, t=t)
    for path in ("runs", shutil.make_archive("all", "zip", "runs")):
        job = distdebug.load(path)
        assert job.report().status == "ok" and "no record" not in str(job.report()) and job.report().notes
    assert distdebug.load(next(Path("runs/tue").rglob("rank0.jsonl"))).nproc == 2
    assert "mon/node0/attempt-" in distdebug.load("runs").report().notes[0]
    (other,) = Path("runs/mon/node1").iterdir()
    (other / "distdebug.json").write_text((other / "distdebug.json").read_text().replace('-0"', '-7"'))
    assert distdebug.load([*Path("runs/mon/node0").iterdir(), other]).report().findings[0].ranks == [0, 1]


def test_a_rank_that_outlives_sigterm_is_not_blamed_for_its_sigkill():
    write_recorded_rank("node0", 0, ev.Alive(0, 0, t=5.0)).fault(0).write_text(
        "Current thread 0x1 (most recent call first):"
    )
    write_recorded_rank("node1", 1, ev.Alive(0, 0, t=35.0))
    report = distdebug.load(["node0", "node1"]).report()
    assert report.findings == [] and "rank 1 just stops" in str(report)
