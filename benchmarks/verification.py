"""The time that `verify` takes on a small job, and its memory on a model of 1 GB beside that of training it."""

import threading
from contextlib import suppress
from functools import partial

import psutil
from harness import show, timed

import distdebug

STEPS = 2


def train(width, layers):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    torch.manual_seed(0)
    data = torch.randn(8 * STEPS, width)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def launch(*size):
    with distdebug.launch(train, args=size) as job:
        assert job.wait().status == "ok"


def verify(*size):
    report = distdebug.verify(train, args=size, steps=STEPS)
    assert not report.findings, report


def peak_of(action):
    """The most memory that this process and its descendants hold together while `action` runs."""
    done, peak = threading.Event(), 0

    def sample():
        nonlocal peak
        while not done.wait(0.05):
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))

    threading.Thread(target=sample, daemon=True).start()
    action()
    done.set()
    return peak / 1e9


def main():
    print("verify")
    launch(16, 2)
    show("a small job, with a warm fork server", [timed(partial(verify, 16, 2)) for _ in range(5)], "s")
    for action in (launch, verify):
        show(f"peak memory of {action.__name__}, with 1.07 GB of weights", [peak_of(partial(action, 4096, 16))], "GB")
