"""From a fault to its final report, and back to working ranks."""

from harness import show, timed

import distdebug

REPEATS = 15
SETUP = """
import os, torch, torch.distributed as dist
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
"""
FAULTS = {
    "an exception": ("assert rank; dist.barrier()", "failed"),
    "a mismatch": ("dist.all_reduce(torch.ones(1 + (rank == 1)))", "hung"),
    "a hang in DDP's backward": ("if rank: model(torch.ones(1)).backward()", "hung"),
    "a cycle of sends": ("dist.send(torch.ones(1), (rank + 1) % 4)", "hung"),
}


def until(job, code, status):
    def run():
        assert job.run(code).status == status

    return timed(run)


def main():
    print("From a fault to its final report, 4 ranks")
    recoveries, deaths = [], []
    with distdebug.start(4, backend="gloo") as job:
        job.run(SETUP)
        for name, fault in FAULTS.items():
            found, recovered = zip(*((until(job, *fault), timed(job.interrupt)) for _ in range(REPEATS)), strict=True)
            show(name, found)
            recoveries += recovered
        for _ in range(REPEATS):
            job.restart()
            job.run(SETUP)
            deaths.append(until(job, "rank or os.kill(os.getpid(), 9); dist.barrier()", "failed"))
    show("a rank killed", deaths)
    show("interrupt() after any of the first four", recoveries)
