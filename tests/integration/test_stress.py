"""Faults at random moments, and jobs and machines at their limits."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import scale
import stress
from helpers import SUM, check, eventually, is_gone, ok

import distdebug
from distdebug.recording import trimming


@pytest.mark.parametrize("fault", dict.fromkeys(stress.FAULTS), ids=lambda fault: fault.__name__)
def test_each_fault(fault):
    assert stress.stress(1, fault) == fault.__name__


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_faults_at_random():
    assert len({stress.stress(seed, way=("launch", "spawn")[seed % 2]) for seed in range(40)}) > 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "fault"),
    [
        ("watch", "rank_killed"),
        ("watch", "kernel_killed"),
        ("verify", "worker_killed"),
        ("verify", "kernel_killed"),
        ("verify", "reference_killed"),
        ("verify", "interrupted_verifying"),
    ],
)
def test_faults_under_watch_and_verify(way, fault):
    assert stress.stress(1, getattr(stress, fault), way) == fault


def test_eight_jobs_at_once_with_both_cores_busy_raise_no_false_alarm():
    Path("train.py").write_text(stress.SCRIPT.replace("200_000", "40") + "dist.barrier()")
    with ExitStack() as stack:
        for _ in range(2):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        jobs = [distdebug.launch("train.py", args=[number]) for number in range(8)]
        for job in jobs:
            ok(job.wait())
            assert job.logs(1).endswith("line 19\n")


@pytest.mark.parametrize(("limit", "tolerance"), [(None, 0.01), pytest.param("1MB", 0.1, marks=pytest.mark.slow)])
def test_a_long_run_is_trimmed_and_its_hang_still_explained(script, monkeypatch, limit, tolerance):
    monkeypatch.setattr(trimming, "MOST_RECORDS", 600)
    body = """
        model = DDP(nn.Linear(1, 1))
        for x in DataLoader(torch.rand(500 + (rank == 2), 1)):
            model(x).sum().backward()  # here
        dist.barrier()
    """
    job = script(body, 3, recording_limit=limit)
    check(job.wait(), "hung", "uneven-batches", [2], "501 batches")
    assert len(job.collectives()) < 900
    live, whole = (each.timeline()._window for each in (job, distdebug.load(job.path)))
    for ours, theirs in zip(live.shares, whole.shares, strict=True):
        forwards = sum(slot[1] for slot in ours) * live.slot, sum(slot[1] for slot in theirs) * whole.slot
        assert forwards[0] == pytest.approx(forwards[1], rel=tolerance)
    loaded = distdebug.load(job.path).report()
    assert loaded.findings == job.report().findings
    assert ("This recording is long" in str(loaded)) == bool(limit)


def test_a_thousand_ranks_get_a_short_finding(workspace):
    scale.write(workspace, 1024, collectives=20)
    (finding,) = distdebug.load(workspace).report().findings
    assert "ranks 0-510, 512-1023" in finding.summary and len(str(finding).splitlines()) < 12


def test_ranks_outlive_their_fork_server(cells):
    job = cells(env={"TORCH_A_SERVER_OF_ITS_OWN": "1"})
    server = psutil.Process(job.eval("os.getppid()")[0])
    assert server.pid != os.getpid()
    ranks = [psutil.Process(pid) for pid in job.eval("os.getpid()").values()]
    server.kill()
    eventually(lambda: is_gone(server))
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
    job.close()
    eventually(lambda: all(map(is_gone, ranks)))


def test_a_rank_stopped_inside_a_collective_is_the_one_waited_for(cells):
    job = cells(3)
    victim = psutil.Process(job.eval("os.getpid()")[2])
    job.run("while not (rank or os.path.exists('go')): time.sleep(0.01)\ndist.barrier()", timeout=0)
    eventually(lambda: "ranks 1-2 have waited" in str(job.report()))
    victim.suspend()
    Path("go").touch()
    eventually(lambda: re.search(r"ranks 0-1 have waited .* for rank 2, .* stopped by a signal", str(job.report())))
    check(job.interrupt(), "hung", "cannot-interrupt", [2], "SIGCONT")
    victim.resume()
    eventually(lambda: job.interrupt().status == "interrupted")  # it first answers the interrupt that it slept through
    assert ok(job.run(SUM)) == {0: 300, 1: 300, 2: 300}


@pytest.mark.slow
def test_a_long_recording_keeps_what_diff_needs_of_a_checkpoint_in_its_middle(script):
    body = """
        torch.manual_seed(0)
        model = DDP(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        if {resumes}:
            model.load_state_dict(torch.load("300.pt"))
        for step in range(301, 305) if {resumes} else range(1, 801):
            optimizer.zero_grad()
            model(torch.ones(2) * (step % 7 + rank)).sum().backward()
            optimizer.step()
            if step % 100 == 0 and rank == 0:
                torch.save(model.state_dict(), f"{{step}}.pt")
    """
    first = script(body.format(resumes=False), recording_limit="1MB")
    ok(first.wait())
    assert "This recording is long" in str(distdebug.load(first.path).report())
    second = script(body.format(resumes=True))
    ok(second.wait())
    (finding,) = distdebug.diff(first.path, second).to_dict()["findings"]
    assert finding["differs"] == "optimizer" and "301" in finding["summary"]
