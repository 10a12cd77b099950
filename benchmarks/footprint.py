"""Memory, idle CPU, and the time that `import distdebug` takes."""

import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import Kernel, show

IDLE_SECONDS = 20
LOOP = """
import torch, torch.distributed as dist
one = torch.ones(1)
for n in range({count}):
    dist.all_reduce(one)
    print("step", n, "loss", 1 / (n + 1))
"""


def process_of(kernel):
    return psutil.Process(int(kernel.run("import os; print(os.getpid())")))


def cpu_seconds(processes):
    """gloo's event loop wakes 100 times a second in each rank, whoever launched it, so it is counted apart."""
    seconds = Counter()
    for thread in (thread for process in processes for thread in Path(f"/proc/{process.pid}/task").iterdir()):
        owner = (
            "gloo's event loops" if "gloo_tcp_loop" in (thread / "comm").read_text() else "the rest, with the kernel"
        )
        seconds[owner] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def idle_ranks():
    with Kernel() as kernel:
        kernel.run("import distdebug; job = distdebug.start(32); assert job.wait().status == 'ok'")
        launcher = process_of(kernel)
        family = [launcher, *launcher.children(recursive=True)]
        show("PSS, without the kernel's own", [sum(each.memory_full_info().pss for each in family[1:]) / 1e6], "MB")
        before = cpu_seconds(family)
        time.sleep(IDLE_SECONDS)
        for name, seconds in sorted((cpu_seconds(family) - before).items()):
            show(f"CPU, {name}", [seconds / IDLE_SECONDS * 100], "%")


def kernel_growth(count):
    with Kernel() as kernel:
        kernel.run("import distdebug, resource; job = distdebug.start(2); job.wait(); display(job)")
        before = process_of(kernel).memory_info().rss
        kernel.run(f"assert job.run({LOOP.format(count=count)!r}).status == 'ok'")
        peak = int(kernel.run("print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)")) * 1024
    show(f"{count:,} collectives and log lines on each of 2 ranks", [(peak - before) / 1e6], "MB")


def import_seconds(statement):
    program = f"import time; started = time.perf_counter(); {statement}; print(time.perf_counter() - started)"
    return [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]


def main():
    print("32 idle ranks")
    idle_ranks()
    print("Growth of the kernel's peak memory, with the dashboard shown")
    for count in (40_000, 400_000):
        kernel_growth(count)
    print("Importing")
    for statement in ("import distdebug", "from distdebug import launch"):
        show(statement, import_seconds(statement))
