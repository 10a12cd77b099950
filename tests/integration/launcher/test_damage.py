"""Ranks that cannot write, files that are lost, and launchers that die."""

from pathlib import Path
from random import Random
from textwrap import dedent

import pytest
import stress
from damaging import check_each_file, report_of
from helpers import check, eventually, ok, printed
from watched import watch_program

import distdebug

NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))\n"
NO_FOLDER = """\
dist.barrier()
while not os.path.exists("seen"): time.sleep(0.01)
import shutil; shutil.rmtree("run", ignore_errors=True)
"""
ENDINGS = {
    "ok": "",
    "exception": "assert rank != 1, 'bad batch'",
    "signal": "if rank == 1: os.kill(os.getpid(), 9)",
    "stuck": "if rank == 1: time.sleep(600)",
    "hang": "if rank == 1: dist.broadcast(torch.ones(3), 0)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_losing_any_one_file_does_not_change_the_verdict(script, ending):
    body = f"for n in range(5): print(n); dist.barrier()\n{ENDINGS[ending]}\ndist.barrier()"
    with script(body, 3, out="run", hang_timeout=1 if ending == "stuck" else None) as job:
        assert (job.wait().status == "ok") == (ending == "ok")
    check_each_file(Path("run"), Random(ending), concluded=True)


@pytest.mark.slow
def test_a_lost_segment_is_damage_and_a_summarized_one_is_not(script):
    body = f"for n in range(2500): dist.barrier()\n{ENDINGS['hang']}\ndist.barrier()"
    with script(body, out="run", recording_limit="1MB") as job:
        assert job.wait().status == "hung"
    (note,) = distdebug.load("run").report().notes
    assert "This recording is long" in note and list(Path("run").glob("rank0.jsonl.1-*"))
    check_each_file(Path("run"), Random(0), 1, concluded=True)


def test_without_the_launchers_file_the_latest_cell_of_the_latest_ranks_is_reported(cells):
    with cells(out="run") as job:
        job.run("dist.barrier(); 1 / 0")
        job.restart()
        job.run("import torch.distributed as dist; dist.barrier()")
        (finding,) = job.run("assert dist.get_rank(), 'the last'; dist.barrier()").findings
    Path("run/launcher.jsonl").unlink()
    assert [each.summary for each in distdebug.load("run").report().findings] == [finding.summary]


@pytest.mark.parametrize("loss", [NO_ROOM, pytest.param(NO_FOLDER, marks=pytest.mark.slow)], ids=["full", "deleted"])
def test_ranks_that_cannot_write_are_not_taken_for_stuck_and_their_hang_is_found(script, loss):
    body = "for n in range(40): print(n); time.sleep(0.1); dist.barrier()\nif rank: dist.barrier()  # here"
    with script(loss + body, out="run", hang_timeout=3) as job:
        if loss == NO_FOLDER:  # what the launcher has not read by then is lost, and it needs to know the group
            eventually(lambda: len(list(job.collectives())) == 2)
            Path("seen").touch()
        report = job.wait()
        finding = check(report, "hung", "conditional-collective", [1])
        assert "The recording on disk is incomplete" in str(report)
    if loss == NO_ROOM:
        assert printed(job, 0).split() == [str(n) for n in range(40)]
        saved = distdebug.load("run").report()
        assert (saved.status, saved.findings[0].summary) == ("hung", finding.summary)
        assert "ranks 0-1 could not write" in str(saved)


def test_a_watched_rank_that_cannot_write_from_its_start_has_its_crash_reported():
    start = "dist.init_process_group('gloo', rank=rank, world_size=2)"
    job = watch_program(f"{NO_ROOM}{start}\nprint('kept')\nassert rank  # here\ndist.barrier()")
    finding = check(job.wait(), "failed", "exception", [0])
    assert printed(job, 0).startswith("kept\n") and "probe failed" not in str(job.report())
    assert distdebug.load(job.export("copy.zip")).report().findings[0].summary == finding.summary


def test_a_launcher_with_no_room_for_its_own_file_still_records_the_status(script):
    with script(f"{NO_ROOM}dist.barrier()\nwhile not os.path.exists('go'): time.sleep(0.01)\n1 / 0", out="run") as job:
        journal = Path("run/launcher.jsonl")
        eventually(lambda: b"Concluded" in journal.read_bytes())
        so_far = journal.read_bytes()
        Path("go").touch()
        assert job.wait().status == "failed"
    journal.write_bytes(so_far)
    code, report, text = report_of("run")
    assert (code, report["status"]) == (1, "failed") and "launcher.jsonl is cut short" in text


@pytest.mark.slow
def test_verify_with_no_room_for_its_tensors_blames_nobody():
    Path("train.py").write_text(stress.SCRIPT.replace("    optimizer.step()", f"    {NO_ROOM}    optimizer.step()"))
    (finding,) = distdebug.verify("train.py", args=["run"]).findings
    assert finding.rule == "cannot-verify" and "no room" in finding.summary


def test_verify_takes_what_a_signal_handler_raises_in_its_hook_for_the_jobs_failure():
    main = """
        import signal
        def handler(*_): raise RuntimeError("a worker died")
        class Setting(float):
            def __float__(self): signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler)
        optimizer.param_groups[0]["read by verify"] = Setting()
    """
    Path("train.py").write_text(stress.SCRIPT.replace("name = ", f"{dedent(main)}name = "))
    report = distdebug.verify("train.py", args=["run"])
    assert report.status == "failed" and "a worker died" in report.findings[0].summary


def test_a_recorded_rank_that_cannot_write_says_so_and_is_not_blamed(cluster):
    ranks = cluster(f"if rank:\n    {NO_ROOM}for _ in range(20): print('on'); dist.barrier()")
    assert "rank 1 can no longer write its recording" in ranks[1].communicate()[0]
    assert [rank.wait() for rank in ranks] == [0, 0]
    code, report, text = report_of("out")
    assert (code, report["findings"]) == (2, []) and "rank 1 could not write" in text


@pytest.mark.slow
def test_recorded_ranks_that_cannot_write_print_where_they_hang(cluster):
    ranks = cluster(f"{NO_ROOM}dist.barrier()\nif rank:\n    time.sleep(600)\ndist.all_reduce(torch.ones(1))")
    waiting, asleep = (next(line for line in rank.stdout if "no op or step" in line) for rank in ranks)
    assert "rank 0" in waiting and "train.py" in waiting and waiting.endswith("dist.all_reduce(torch.ones(1))\n")
    assert "rank 1" in asleep and asleep.endswith("time.sleep(600)\n")


def test_an_export_says_that_the_job_was_still_running(script):
    job = script("print('in'); time.sleep(600)")
    eventually(lambda: "in" in job.logs(1))
    text = str(distdebug.load(job.export("early.zip")).report())
    assert "still running at export" in text and "Interrupted" not in text


def test_a_lost_log_is_named(script):
    ok(script("print('a'); time.sleep(0.01); print('b')", out="run").wait())
    Path("run/rank0.log").unlink()
    Path("run/rank1.log").write_text("")
    assert "rank0.log, rank1.log are missing or cut" in str(distdebug.load("run").report())
