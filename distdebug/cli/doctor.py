"""`distdebug doctor`: tries each thing that distdebug needs of this machine."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import click

from distdebug import api
from distdebug.launcher import machine
from distdebug.recording import nvml
from distdebug.recording.folder import DEFAULT_PARENT
from distdebug.text.words import count, size

_OLDEST_TORCH = (2, 9)
_TRIAL = "import torch, torch.distributed as d; t = torch.ones(1); d.all_reduce(t); t.item()"
_GPU_TRIAL = _TRIAL.replace("ones(1)", "ones(1).cuda()")
_FAIRSCALE_TRIAL = """
from fairscale.nn import FullyShardedDataParallel
FullyShardedDataParallel(torch.nn.Linear(2, 2).cuda())(torch.ones(2).cuda()).sum().backward()
"""
_INSTALL = "in a clone, pip install -e '.[workshop]'"


class Check(NamedTuple):
    mark: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


@click.command()
def doctor() -> None:
    """Check that this machine can do each thing, and say what to do where it cannot."""
    failed = False
    for check in (*_packages(), *_resources(), *_trial(), *_workshop_trial(), *_nccl_trial()):
        click.echo(f"{check.mark:5} {check.subject:14} {check.text}")
        failed |= check.mark == "FAIL"
    sys.exit(int(failed))


def _packages() -> Iterator[Check]:
    for name in ("torch", "jupyterlab", "ipykernel", "ipywidgets", "anywidget", "matplotlib"):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Check("FAIL" if name == "torch" else "note", name, f"not installed: pip install {name}")
            continue
        if name == "torch" and tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            yield Check("FAIL", name, f"{version} is too old: pip install --upgrade torch")
        elif name == "ipykernel" and version.startswith("7.0."):
            yield Check("note", name, f"{version} is not supported: pip install --upgrade ipykernel")
        else:
            yield Check("ok", name, version)


def _resources() -> Iterator[Check]:
    if gpus := nvml.visible_count():
        yield Check(
            "ok", "GPUs", f"{count(gpus, 'GPU')}: NCCL for up to {count(gpus, 'rank')}, or more with backend=nccl"
        )
    else:
        yield Check("note", "GPUs", "none found: ranks run on the CPU, with gloo")
    if os.access(DEFAULT_PARENT if DEFAULT_PARENT.exists() else Path(), os.W_OK):
        yield Check("ok", "recordings", f"can be written to {DEFAULT_PARENT}/")
    else:
        yield Check("note", "recordings", "this folder is not writable: pass out= or --out")
    if Path("/dev/shm").is_dir():
        free = shutil.disk_usage("/dev/shm").free
        advice = "" if free > 2**29 else ", little for DataLoader workers: in Docker, pass --shm-size=2g"
        yield Check("note" if advice else "ok", "shared memory", f"{size(free)} free{advice}")


def _trial() -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder, api.start(2, backend="gloo", out=folder) as job:
        report = job.wait(timeout=120)
        report = job.run(_TRIAL, timeout=30) if report.status == "ok" else report
        if report.results != {0: 2, 1: 2}:
            yield Check("FAIL", "launch", f"two ranks could not all_reduce on loopback:\n{report}\n{job.logs(0)}")
            return
        yield Check("ok", "launch", "two ranks ran an all_reduce on loopback")
        hung = job.run(f"{_TRIAL}\nif d.get_rank(): d.barrier()", timeout=30).status == "hung"
        spied = not job.stacks().notes
        recovered = hung and job.run(_TRIAL, timeout=30).results == {0: 2, 1: 2}
    if recovered:
        yield Check("ok", "hangs", "a hang was found, and the ranks recovered from it")
    else:
        yield Check("FAIL", "hangs", f"not {'recovered from' if hung else 'found'} with this torch: try torch 2.13")
    if spied:
        yield Check("ok", "stacks", "py-spy can read the ranks")
    else:
        yield Check(
            "note",
            "stacks",
            "py-spy cannot read the ranks, so stacks lack native frames and workers: pip install py-spy; "
            "in Docker, pass --cap-add=SYS_PTRACE; on Linux, set kernel.yama.ptrace_scope to 1 or 0",
        )


def _workshop_trial() -> Iterator[Check]:
    """Try what only the lessons need."""
    if not (has_fairscale := find_spec("fairscale")):
        yield Check("note", "fairscale", f"not installed, and lesson 7 needs it: {_INSTALL}")
    if not machine.torch_can_simulate():
        yield Check("note", "simulated GPUs", f"lessons 6, 7 and 9 need torch 2.13 or later for them: {_INSTALL}")
        return
    env = {"ENABLE_NCCL_BASE_COLLECTIVES": "0"}  # as in lesson 7
    with tempfile.TemporaryDirectory() as folder, api.start(2, simulate_gpus=2, env=env, out=folder) as job:
        report = job.wait(timeout=120)
        report = job.run(_GPU_TRIAL, timeout=60) if report.status == "ok" else report
        if report.results != {0: 2, 1: 2}:
            yield Check("FAIL", "simulated GPUs", f"two ranks could not all_reduce: try torch 2.13\n{report}")
            return
        yield Check("ok", "simulated GPUs", "two ranks ran an all_reduce on them")
        if has_fairscale and (report := job.run(_FAIRSCALE_TRIAL, timeout=60)).status != "ok":
            yield Check("FAIL", "fairscale", f"its FSDP does not run, and lesson 7 needs it: {_INSTALL}\n{report}")
        elif has_fairscale:
            yield Check("ok", "fairscale", "its FSDP ran forward and backward on simulated GPUs")


def _nccl_trial() -> Iterator[Check]:
    if not (gpus := nvml.visible_count()):
        return
    with tempfile.TemporaryDirectory() as folder, api.start(2, backend="nccl", out=folder) as job:
        report = job.wait(timeout=120)
        report = job.run(_GPU_TRIAL, timeout=60) if report.status == "ok" else report
        if report.results == {0: 2, 1: 2}:
            yield Check("ok", "NCCL", f"two ranks ran an NCCL all_reduce on {'two GPUs' if gpus > 1 else 'one GPU'}")
        else:
            advice = "check that torch is a CUDA build, and run again with NCCL_DEBUG=WARN"
            yield Check("FAIL", "NCCL", f"two ranks could not all_reduce: {advice}\n{report}\n{job.logs(0)}")
