"""`distdebug.spawn` behaves as `torch.multiprocessing.spawn` does."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from helpers import eventually, ok

import distdebug

# What `launch` sets. With it, these jobs are forked from the servers that other tests have warmed.
WARM = {"OMP_NUM_THREADS": 1}
# PyTorch's "Getting Started with Distributed Data Parallel", with the device and the backend left open.
TUTORIAL = """
import os, torch, torch.distributed as dist, torch.nn as nn, torch.optim as optim
from torch.nn.parallel import DistributedDataParallel as DDP

def setup(rank, world_size):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group(BACKEND, rank=rank, world_size=world_size)

class ToyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net1, self.relu, self.net2 = nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)

    def forward(self, x):
        return self.net2(self.relu(self.net1(x)))

def demo_basic(rank, world_size):
    setup(rank, world_size)
    device = rank if BACKEND == "nccl" else "cpu"
    ddp_model = DDP(ToyModel().to(device), device_ids=[rank] if BACKEND == "nccl" else None)
    optimizer = optim.SGD(ddp_model.parameters(), lr=0.001)
    nn.MSELoss()(ddp_model(torch.randn(20, 10)), torch.randn(20, 5).to(device)).backward()
    optimizer.step()
    dist.destroy_process_group()
    return ddp_model.module.net2.bias.tolist()
"""


def tutorial(backend):
    names = {"BACKEND": backend, "__name__": "tutorial"}
    Path("tutorial.py").write_text(TUTORIAL)
    exec(compile(TUTORIAL, Path("tutorial.py").absolute(), "exec"), names)
    return names["demo_basic"]


def run_python(source):
    Path("main.py").write_text(textwrap.dedent(source))
    return subprocess.run([sys.executable, "main.py"], capture_output=True, text=True, timeout=110)


@pytest.mark.parametrize(("backend", "gpus"), [("gloo", None), ("nccl", 2)])
def test_the_ddp_tutorial_runs_and_runs_again(backend, gpus):
    job = distdebug.spawn(tutorial(backend), args=(2,), nprocs=2, join=True, simulate_gpus=gpus, env=WARM)
    first = ok(job.report())
    assert first[0] == first[1] and not job.report().notes
    assert "all_reduce" in {op.op for op in job.collectives()}
    job.restart()
    again = ok(job.wait())
    assert again[0] == again[1] != first[0]


def test_a_spawned_job_can_be_paused():
    job = distdebug.spawn(tutorial("gloo"), (2,), 2, pause_on="collective", env=WARM)
    assert job.wait().status == "paused"
    assert job.eval("rank") == {0: 0, 1: 1}
    ok(job.resume())


def test_ranks_have_no_group_and_none_of_torchruns_variables():
    def look(rank):
        import multiprocessing
        import os

        import torch.distributed as dist

        names = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}
        return rank, dist.is_initialized(), names & set(os.environ), multiprocessing.get_start_method()

    assert ok(distdebug.spawn(look, nprocs=2, env=WARM).wait()) == {n: (n, False, set(), "spawn") for n in range(2)}


def test_a_forgotten_address_fails_as_it_would_without_distdebug():
    def forgetful(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo", rank=rank, world_size=2)

    with pytest.raises(distdebug.RankError, match="MASTER_ADDR"):
        distdebug.spawn(forgetful, nprocs=2, join=True, env=WARM)
    assert distdebug.current().eval("rank") == {0: 0, 1: 1}


def test_a_job_without_a_group_has_logs_stacks_and_crash_findings():
    import torch.multiprocessing as mp

    def work(rank, go):
        import os
        import signal

        print("hello from", rank)
        go.wait()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)

    go = mp.get_context("spawn").Event()
    job = distdebug.spawn(work, (go,), 2, env=WARM)
    eventually(lambda: all(f"hello from {rank}" in job.logs(rank) for rank in range(2)))

    def waiting():
        return {thread.rank for thread in job.stacks().threads if any(at.code == "go.wait()" for at in thread.stack)}

    eventually(lambda: waiting() == {0, 1})
    go.set()
    report = job.wait()
    assert (report.status, report.findings[0].ranks) == ("failed", [1]) and "SIGSEGV" in str(report)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: None, {}, "it gets its rank"),
        ("train.py", {}, "use launch"),
        (print, {"nprocs": 0}, "nprocs must be"),
        (print, {"args": 3}, "list or a tuple"),
        (print, {"args": (1, threading.Lock())}, r"Cannot send args\[1\]"),
    ],
)
def test_bad_input_is_refused(function, options, message):
    with pytest.raises(distdebug.UsageError, match=message):
        distdebug.spawn(function, **options)


@pytest.mark.slow
def test_a_script_waits_for_its_ranks_and_shows_their_failure():
    done = run_python("""
        import os, sys, distdebug
        def work(rank):
            assert "OMP_NUM_THREADS" not in os.environ
            raise KeyError(f"rank {rank} got this far")
        os.environ.pop("OMP_NUM_THREADS", None)
        distdebug.spawn(work, nprocs=2)
        assert "torch" not in sys.modules
    """)
    assert done.returncode == 0 and "got this far" in done.stderr, done.stderr


@pytest.mark.slow
def test_the_repro_notebook_spawns_again():
    done = run_python("""
        import torch, torch.distributed as dist, torch.multiprocessing as mp, distdebug
        def work(rank, sizes, queue):
            dist.init_process_group("gloo", "tcp://127.0.0.1:12355", rank=rank, world_size=2)
            queue.put(rank)
            dist.all_reduce(torch.ones(int(sizes[rank])))
        job = distdebug.spawn(work, (torch.tensor([1, 2]), mp.get_context("spawn").Queue()), 2)
        job.wait()
        print(job.export("repro.ipynb").reproduced)
    """)
    assert done.stdout == "True\n", done.stderr
