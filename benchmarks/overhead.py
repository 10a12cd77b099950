"""What distdebug adds to a training step and to a collective, against plain torchrun.

A shared machine's speed drifts by more than the difference. So the jobs take turns of a few steps, with all the
processes of the others stopped, and each turn is compared with those of two torchrun jobs in the same round.

OVERHEAD_SECONDS sets how long it all takes, and OVERHEAD_WORKLOADS (as in "ddp,all_reduce") what that time is spent on.
"""

import math
import os
import random
import signal
import socket
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from harness import HERE, TORCHRUN, free_port


class Workload(NamedTuple):
    title: str
    nproc: int
    turn: int
    """The timed steps of a turn. With its untimed one, that has no factor in common with the periods of the checks."""


WORKLOADS = {
    "ddp": Workload("DDP", 2, 6),
    "fsdp2": Workload("FSDP2", 2, 6),
    "pipeline": Workload("Pipeline", 2, 6),
    "fsdp2_tp": Workload("FSDP2+TP, 4 ranks", 4, 6),
    "all_reduce": Workload("`all_reduce`", 2, 300),
}
OURS, BASELINES = ("run", "watch", "record"), ("torchrun", "torchrun again")
FIRST_ROUNDS = 3
"""These cover the 16 steps at the start of a job, every one of which is checked. They are reported apart."""
SETTLED = 130
"""The number of updates from which on the checks are as rare as in a long run."""
# Whether glibc returns a step's memory to the system is a matter of luck, which lasts as long as the process.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Turn(NamedTuple):
    """Seconds for each step of a turn."""

    wall: float
    cpu: float
    """The mean of the ranks."""


def command(launcher, nproc):
    torchrun = [*TORCHRUN, f"--nproc-per-node={nproc}", f"--master-port={free_port()}"]
    return {
        "run": [sys.executable, "-m", "distdebug", "run", f"-n{nproc}"],
        "watch": [sys.executable, "-m", "distdebug", "watch", *torchrun],
        "record": [*torchrun, "-m", "distdebug", "record", "--out", f"recorded-{nproc}"],
    }.get(launcher, torchrun)


class Job:
    def __init__(self, launcher, nproc, workloads):
        self.launcher, self.nproc = launcher, nproc
        address, self.log = f"{launcher} {nproc}.socket", Path(f"{launcher} {nproc}.log")
        self.listener = socket.create_server(address, family=socket.AF_UNIX)
        self.listener.settimeout(1)
        with self.log.open("w") as log:
            line = [*command(launcher, nproc), str(HERE / "workloads.py"), address, *workloads]
            environment = os.environ | STEADY_HEAP | {"TMPDIR": os.getcwd()}
            self.process = psutil.Popen(line, stdout=log, stderr=log, env=environment)
        self.processes, self.ranks = [self.process], []

    def wait_for_ranks(self):
        while len(self.ranks) < self.nproc:
            assert self.process.poll() is None, self.log.read_text()
            with suppress(TimeoutError):
                self.ranks.append(self.listener.accept()[0].makefile("rw"))
        self.processes += self.process.children(recursive=True)
        self.signal(psutil.Process.suspend)

    def ask(self, *words):
        """Let the job run until its ranks have carried out a command of workloads.py's. Returns their answers."""
        self.signal(psutil.Process.resume)
        for rank in self.ranks:
            print(*words, file=rank, flush=True)
        answers = [rank.readline().split() for rank in self.ranks]
        assert all(answers), self.log.read_text()
        self.signal(psutil.Process.suspend)
        return [list(map(float, answer)) for answer in answers]

    def take_turn(self, name):
        wall, cpu = zip(*self.ask("time", name, WORKLOADS[name].turn), strict=True)
        return Turn(max(wall), statistics.mean(cpu))

    def signal(self, method):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                method(process)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.processes += self.process.children(recursive=True)
        self.signal(psutil.Process.kill)


def measure(nproc, names, deadline):
    """Return the turn of each round, by workload and launcher. At least two rounds follow the first ones."""
    with ExitStack() as cleanup:
        jobs = []
        for launcher in (*OURS, *BASELINES):
            jobs.append(Job(launcher, nproc, names))
            cleanup.callback(jobs[-1].kill)
        for job in jobs:
            job.wait_for_ranks()
        turns, order, rounds, seconds = defaultdict(list), random.Random(0), 0, 0.0
        while rounds < FIRST_ROUNDS + 2 or time.monotonic() + seconds < deadline:
            for job in jobs if rounds == FIRST_ROUNDS else ():
                for name in names:
                    job.ask("skip", name, SETTLED)
            started = time.monotonic()
            for name in names:
                for job in order.sample(jobs, len(jobs)):
                    turns[name, job.launcher].append(job.take_turn(name))
            rounds, seconds = rounds + 1, time.monotonic() - started
    return turns


def added(ours, theirs, unit):
    """Describe the mean difference, round by round, between two sets of jobs, with its standard error."""
    ours, theirs = ([statistics.mean(each) for each in zip(*jobs, strict=True)] for jobs in (ours, theirs))
    scale, digits = (100 / statistics.mean(theirs), 1) if unit == "%" else (1e6, 0)
    differences = [(one - other) * scale for one, other in zip(ours, theirs, strict=True)]
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return f"{statistics.mean(differences):+.{digits}f} ± {error:.{digits}f}{unit}"


def show(title, turns, names, clock, rounds):
    if not names:
        return
    print(f"\n| {title} | Rounds | torchrun | `run` | `watch` | `record` | All three | torchrun again |")
    print("|---" * 8 + "|")
    for name in names:
        ours, plain = (
            [[getattr(t, clock) for t in turns[name, it][rounds]] for it in its] for its in (OURS, BASELINES)
        )
        step = statistics.mean(plain[0] + plain[1])
        usual, unit = (f"{step * 1e6:.0f} µs", " µs") if name == "all_reduce" else (f"{step * 1e3:.0f} ms", "%")
        pairs = [*(([job], plain) for job in ours), (ours, plain), (plain[1:], plain[:1])]
        cells = " | ".join(added(*pair, unit) for pair in pairs)
        print(f"| {WORKLOADS[name].title} | {len(plain[0])} | {usual} | {cells} |")


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stopped processes would otherwise stay for ever
    names = os.environ.get("OVERHEAD_WORKLOADS", ",".join(WORKLOADS)).split(",")
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"There is no workload {unknown.pop()!r}: the workloads are {', '.join(WORKLOADS)}.")
    deadline, turns = time.monotonic() + float(os.environ.get("OVERHEAD_SECONDS", 345)), {}
    # A workload's time is in proportion to its ranks, since they share the cores.
    shares = {name: WORKLOADS[name].nproc * (0.1 if name == "all_reduce" else 1) for name in names}
    for nproc in sorted({WORKLOADS[name].nproc for name in names}, reverse=True):
        batch, left = [name for name in names if WORKLOADS[name].nproc == nproc], sum(shares.values())
        now = time.monotonic()
        turns |= measure(nproc, batch, now + (deadline - now) * sum(map(shares.pop, batch)) / left)
    failed = [path for path in Path().rglob("rank*.jsonl") if b"probe failed and is off" in path.read_bytes()]
    assert not failed, f"A probe turned itself off, so its cost would be missing: {failed}"
    training = [name for name in names if name != "all_reduce"]
    show("Time of a step", turns, training, "wall", slice(FIRST_ROUNDS, None))
    show("A rank's CPU time", turns, names, "cpu", slice(FIRST_ROUNDS, None))
    show("Time of a job's first steps", turns, training, "wall", slice(FIRST_ROUNDS))
