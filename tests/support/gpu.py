"""Helpers for tests/nccl, whose tests run unchanged on real GPUs and on the stand-in."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import eventually

GPUS = torch.cuda.device_count()
ON_STANDIN = "STANDIN_DIR" in os.environ
PATIENCE = 10
"""Seconds for a verdict, once the ranks are past starting up."""

needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
needs_standin = pytest.mark.skipif(not ON_STANDIN, reason="reads a counter that only the stand-in has")

# Kernels do nothing on the stand-in, so values are made on the CPU and copied.
PRELUDE = """\
import ctypes, datetime, os, pathlib, threading, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)

def gpu(value, size=1):
    return torch.full((size,), float(value)).to(device)

def total(value=1, group=None):
    x = gpu(value)
    dist.all_reduce(x, group=group)
    return x.item()

def batch(*ops):
    for work in dist.batch_isend_irecv([dist.P2POp(*op) for op in ops]):
        work.wait()

def ring():
    got = gpu(-1)
    batch((dist.isend, gpu(rank), (rank + 1) % world), (dist.irecv, got, (rank - 1) % world))
    return got.item()

def ready():
    print("ready", flush=True)

def signal(name):
    pathlib.Path(name).touch()

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
# NCCL accepts ranks on one GPU if it takes them for different hosts. distdebug does this for its own ranks.
_SHARE_GPUS = """\
import os
os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0")
"""


def torchrun(body, nproc=2, *, env=None):
    """Run a script that begins with PRELUDE, without distdebug. Returns the exit code and the output."""
    Path("plain.py").write_text((_SHARE_GPUS if nproc > GPUS else "") + PRELUDE + textwrap.dedent(body))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", **(env or {})}
    with open("plain.log", "w") as log:
        process = subprocess.Popen(
            [*launcher, f"--nproc-per-node={nproc}", "plain.py"], stdout=log, stderr=log, env=env
        )
    try:
        return process.wait(90), Path("plain.log").read_text()
    finally:
        process.terminate()  # unlike a kill, this lets torchrun end its ranks
        process.wait()


def passes_under_torchrun(body, nproc=2, *, env=None):
    """Return the script's output."""
    code, output = torchrun(body, nproc, env=env)
    assert code == 0, output
    return output


def verdict(job):
    """The report on a script. PATIENCE counts from when all its ranks have called `ready()`."""

    def is_ready():
        return all("ready" in job.logs(rank) for rank in range(job.nproc))

    eventually(lambda: job.wait(0.2).status != "running" or is_ready(), timeout=60)
    return job.wait(PATIENCE)


def hung(report, *rules, ranks=None):
    """Assert a hang whose first finding has one of these rules, or any rule if none is given."""
    assert report.status == "hung" and report.findings, report
    finding = report.findings[0]
    assert not rules or finding.rule in rules, report
    assert ranks is None or list(finding.ranks) == ranks, report
    return finding
