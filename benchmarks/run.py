"""Times what docs/performance.md reports. Run it on an idle machine: `make benchmarks`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import distdebug

REPEATS = 15
IMPORTS = "import os, time, torch, torch.distributed as dist\n"
ALL_REDUCES = """
t = torch.ones(1)
started = time.process_time()
for _ in range(3000):
    dist.all_reduce(t)
(time.process_time() - started) / 3000
"""


def ddp_step():
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    model(torch.ones(8)).sum().backward()
    torch.optim.Adam(model.parameters()).step()


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def show(name, seconds):
    print(f"{name:58} median {statistics.median(seconds) * 1e3:8.2f} ms   worst {max(seconds) * 1e3:8.2f} ms")


def launch():
    assert distdebug.launch(ddp_step, 4, backend="gloo").wait().status == "ok"


def until_status(job, code, status):
    def run():
        assert job.run(code).status == status

    return timed(run), timed(job.interrupt)


def plain_all_reduce():
    """The same loop in two processes that distdebug has no part in."""
    *loop, result = ALL_REDUCES.strip().splitlines()
    init = f"dist.init_process_group('gloo', 'file://{Path.cwd()}/store', rank=int(os.environ['RANK']), world_size=2)"
    program = "\n".join([IMPORTS, init, *loop, f"print({result}, flush=True)", "dist.barrier()", "os._exit(0)"])
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", program]
    ranks = [subprocess.Popen(command, env={**env, "RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    return [float(rank.communicate()[0]) for rank in ranks]


def main():
    show("First launch through one DDP and Adam step, 4 ranks", [timed(launch)])
    show("Relaunch through the same step", [timed(launch) for _ in range(REPEATS)])
    with distdebug.start(4, backend="gloo") as job:
        job.run(
            IMPORTS + "rank = dist.get_rank(); model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))"
        )
        show("Trivial cell, 4 ranks", [timed(lambda: job.run("1")) for _ in range(REPEATS)])
        faults = {
            "an exception": ("assert rank; dist.barrier()", "failed"),
            "a mismatch": ("dist.all_reduce(torch.ones(1 + (rank == 1)))", "hung"),
            "a hang in DDP's backward": ("if rank: model(torch.ones(1)).backward()", "hung"),
            "a cycle of sends": ("dist.send(torch.ones(1), (rank + 1) % 4)", "hung"),
        }
        for name, (code, status) in faults.items():
            found, recovered = zip(*(until_status(job, code, status) for _ in range(REPEATS)), strict=True)
            show(f"From {name} to its final report", found)
            show("  and interrupt() from there", recovered)
    with distdebug.start(2, backend="gloo") as job:
        show(
            "CPU time of one all_reduce, 2 ranks, recorded and checked", job.run(IMPORTS + ALL_REDUCES).results.values()
        )
    show("  and without distdebug", plain_all_reduce())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
