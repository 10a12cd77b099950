"""Attaching to a job that distdebug did not start."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import check, eventually

import distdebug
from distdebug.launcher import attaching
from distdebug.launcher.stacks import SpyError

TREE = """
import os, subprocess, sys, time
name, *children = sys.argv[1].split(">")
for word in children[0].split(",") if children else ():
    env = dict(pair.split("=") for pair in word.split() if "=" in pair)
    flags = ["--multiprocessing-fork"] * ("spawned" in word)
    subprocess.Popen([sys.executable, "-S", "tree.py", ">".join([word, *children[1:]]), *flags], env=os.environ | env)
open(f"up{os.getpid()}", "w")
time.sleep(120)
"""


@pytest.mark.parametrize(
    ("tree", "processes", "depths"),
    [
        ("torchrun>RANK=2 LOCAL_RANK=0,RANK=3 LOCAL_RANK=1>spawned,spawned", 7, {2: 1, 3: 1}),
        ("shell>script>spawned,spawned>spawned,spawned", 8, {0: 2, 1: 2}),
        ("slurmstepd>SLURM_PROCID=1>RANK=2 LOCAL_RANK=0,RANK=3 LOCAL_RANK=1", 4, {2: 2, 3: 2}),
        ("slurmstepd>SLURM_PROCID=0,SLURM_PROCID=1>worker", 5, {0: 1, 1: 1}),
        ("lightning>LOCAL_RANK=1,LOCAL_RANK=2", 3, {0: 0, 1: 1, 2: 1}),
    ],
    ids=["torchrun", "mp.spawn", "srun torchrun", "srun", "lightning"],
)
def test_attach_tells_ranks_from_their_workers(tree, processes, depths):
    Path("tree.py").write_text(TREE)
    with subprocess.Popen([sys.executable, "-S", "tree.py", tree], start_new_session=True) as top:
        try:
            eventually(lambda: len(list(Path().glob("up*"))) == processes)
            found = attaching._ranks(psutil.Process(top.pid))
            lines = {rank: [each.pid for each in (it, *it.parents())] for rank, it in found.items()}
            assert {rank: line.index(top.pid) for rank, line in lines.items()} == depths
            assert all(attaching._ranks(process) == found for process in found.values())
        finally:
            os.killpg(top.pid, signal.SIGKILL)


def test_attach_to_something_else():
    with subprocess.Popen(["sleep", "60"]) as process:
        with pytest.raises(distdebug.UsageError, match="neither a rank nor a launcher"):
            distdebug.attach(process.pid)
        process.kill()
    with pytest.raises(distdebug.UsageError, match="no process"):
        distdebug.attach(process.pid)


def test_attach_points_out_the_rank_that_is_elsewhere(cluster, monkeypatch):
    body = """
        dist.all_reduce(torch.ones(3)); open(f"ready{rank}", "w")
        if rank == 1:
            dist.all_reduce(torch.ones(2, 2))  # here
        dist.barrier()
    """
    processes = cluster(body, 3, command=["train.py"])
    eventually(lambda: len(list(Path().glob("ready*"))) == 3, timeout=90)
    job = eventually(lambda: (job := distdebug.attach(processes[2].pid)) and all_wait(job) and job)
    check(job.report(), "running", "elsewhere", [1], "in all_reduce")
    assert "ranks 0, 2\n" in str(job.stacks())
    assert all(process.poll() is None for process in processes)

    def refuse(*args, **options):
        raise SpyError("Permission Denied")

    monkeypatch.setattr(attaching, "dump", refuse)
    with pytest.raises(distdebug.UsageError, match="ptrace_scope"):
        distdebug.attach(processes[0].pid)


def all_wait(job):
    """Whether every rank has reached its collective."""
    waiting = {it.rank for it in job.stacks().threads if {"barrier", "all_reduce"} & {f.function for f in it.stack}}
    return waiting == {0, 1, 2}
