"""What the probes add to a training step and to a collective, against plain torchrun.

A shared machine's speed drifts by more than the difference. So the jobs run in turns of a second or two, with all the
processes of the others stopped, and only work that was done within one turn counts. Two copies of one job also
differ by a few percent for as long as they run, so each is run several times, and the error is that between copies.
"""

import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from harness import TORCHRUN, free_port

TURN = 1.5
COPIES = 4
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
log = open(sys.argv[1] if dist.get_rank() == 0 else os.devnull, "w", buffering=1)

def train(name, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(120):
        started = time.time()
        model(torch.randn(8, 64, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step:
            print(name, started, time.time(), time.time() - started, file=log)

def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)))

models = {"DDP": nn.parallel.DistributedDataParallel(transformer()), "FSDP2": transformer()}
for module in (*models["FSDP2"], models["FSDP2"]):
    fully_shard(module)
print("ready 0 0 0", file=log)
while not os.path.exists("go"):
    time.sleep(0.05)
for name, model in models.items():
    train(name, model)
one = torch.ones(1)
for _ in range(50):
    started, cpu = time.time(), time.process_time()
    for _ in range(100):
        dist.all_reduce(one)
    print("all_reduce", started, time.time(), (time.process_time() - cpu) / 100, file=log)
dist.barrier()
os._exit(0)
"""


def signal_all(job, method):
    with suppress(psutil.NoSuchProcess):
        for process in (job, *job.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                method(process)


def run_in_turns(commands):
    """By job, then measure: the values."""
    logs = {name: Path(f"log{index}") for index, name in enumerate(commands)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    jobs = {name: psutil.Popen([*command, "train.py", logs[name]], **quiet) for name, command in commands.items()}
    turns = defaultdict(list)
    try:
        while not all(log.exists() and log.read_text() for log in logs.values()):
            assert all(job.poll() is None for job in jobs.values())
            time.sleep(0.1)
        for job in jobs.values():
            signal_all(job, psutil.Process.suspend)
        Path("go").touch()
        while running := [name for name, job in jobs.items() if job.poll() is None]:
            for name in running:
                signal_all(jobs[name], psutil.Process.resume)
                started = time.time()
                time.sleep(TURN)
                turns[name].append((started, time.time()))
                signal_all(jobs[name], psutil.Process.suspend)
    finally:
        for job in jobs.values():
            signal_all(job, psutil.Process.kill)
    results = {name: defaultdict(list) for name in jobs}
    for name, log in logs.items():
        for measure, started, ended, value in map(str.split, log.read_text().splitlines()):
            if any(first <= float(started) and float(ended) <= last for first, last in turns[name]):
                results[name][measure].append(float(value))
    return results


def commands():
    return {
        "torchrun": [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"],
        "distdebug": ["distdebug", "run", "-n2"],
        "distdebug, silent checks off": ["distdebug", "run", "-n2", "--silent-checks=off"],
    }


def main():
    Path("train.py").write_text(SCRIPT)
    results = run_in_turns({(name, copy): line for copy in range(COPIES) for name, line in commands().items()})
    for measure, scale, unit in (("DDP", 1e3, "ms"), ("FSDP2", 1e3, "ms"), ("all_reduce", 1e6, "µs")):
        print("CPU time of an all_reduce on a rank" if unit == "µs" else f"Training step, {measure}, 2 ranks")
        means = {name: [statistics.mean(results[name, n][measure]) for n in range(COPIES)] for name in commands()}
        for name, values in means.items():
            mean, error = statistics.mean(values), statistics.stdev(values) / COPIES**0.5
            change = mean / statistics.mean(means["torchrun"]) - 1
            print(f"  {name:56} {mean * scale:8.1f} {unit}  ±{error * scale:.1f}  {change:+.1%}", flush=True)
