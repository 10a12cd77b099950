"""Measures the ranks' CPU and memory, and the machine's GPUs, for the timeline."""

import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress

import psutil

from distdebug.launcher import nvml
from distdebug.launcher.crew import Crew
from distdebug.recording import events as ev

_EVERY = 0.5


def sample(
    crew: Crew, simulated: bool, running: Callable[[], bool], write: Callable[[ev.Event], None], stop: threading.Event
) -> None:
    """The body of a thread. It has NVML to itself, so nothing is shut down under it."""
    crew.started.wait()
    # Process objects of its own, because cpu_percent measures from its last call on each.
    processes: dict[int, psutil.Process] = {}
    for number, rank in enumerate(crew.ranks):
        with suppress(psutil.Error):
            processes.update({number: psutil.Process(rank.ps.pid)} if rank.ps else {})
    ranks = {process.pid: number for number, process in processes.items()}
    _start_measuring(processes.values())
    with nullcontext(0) if simulated else nvml.session() as gpus:
        first = True  # comes early and whatever the ranks do, so that a short job has a sample too
        while not stop.wait(_EVERY / 5 if first else _EVERY):
            if first or running():
                usage = {number: used for number, process in processes.items() if (used := _usage(process))}
                write(ev.Sampled(usage, tuple(nvml.read(index, ranks) for index in range(gpus))))
            else:
                _start_measuring(processes.values())
            first = False


def _start_measuring(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.cpu_percent()


def _usage(process: psutil.Process) -> tuple[float, int] | None:
    try:
        percent, resident = process.cpu_percent(), process.memory_info().rss
    except psutil.Error:
        return None
    return (percent, resident) if resident else None  # a process that has ended reads as zero until it is reaped
