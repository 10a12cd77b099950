"""Measurements over time: each GPU's, and each rank's CPU and memory."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distdebug.recording import events as ev
from distdebug.recording.model import Recording

Points = list[tuple[float, float | None]]
"""A value of None is a reading that was not available."""
Timed = TypeVar("Timed", bound=ev.Event)

_GIB = 2**30
_BUSY = 90


@dataclass(frozen=True)
class Series:
    name: str
    rank: int | None
    points: Points


@dataclass(frozen=True)
class Track:
    title: str
    unit: str
    series: list[Series]

    @property
    def missing(self) -> bool:
        return all(value is None for series in self.series for _, value in series.points)


def within(events: Sequence[Timed], start: float, end: float, most: int) -> Sequence[Timed]:
    """At most `most` of them, evenly spaced, with one more on each side so that lines reach the edges."""
    first = max(bisect_left(events, start, key=lambda event: event.t) - 1, 0)
    last = bisect_left(events, end, key=lambda event: event.t) + 1
    return events[first : last : max(-(-(last - first) // most), 1)]


def _users(recording: Recording, gpu: ev.GpuReading) -> dict[int, str]:
    """The ranks on a GPU, with their names for it. NVML's index is not CUDA's, so they are joined on the UUID."""
    named = {r.number: m.device for r in recording.ranks for m in r.gpu_memory[-8:] if gpu.uuid and m.uuid == gpu.uuid}
    return {**dict.fromkeys(gpu.processes, ""), **named}


def _gpus(recording: Recording) -> dict[int, ev.GpuReading]:
    """Those that ranks use, or all if none does, each with a reading from before any loss."""
    samples = recording.samples
    readings = (
        gpu for sample in (*samples[:1], *samples[len(samples) // 2 :][:1], *samples[-1:]) for gpu in sample.gpus
    )
    known: dict[int, ev.GpuReading] = {}
    for gpu in readings:
        if gpu.index not in known or (gpu.uuid and len(gpu.processes) >= len(known[gpu.index].processes)):
            known[gpu.index] = gpu
    return {index: gpu for index, gpu in known.items() if _users(recording, gpu)} or known


def tracks(recording: Recording, start: float, end: float, most: int) -> Iterator[Track]:
    samples = within(recording.samples, start, end, most)
    for index, gpu in _gpus(recording).items():
        users = _users(recording, gpu)
        names = sorted({f"{device} of rank {rank}" for rank, device in users.items() if device})
        title = f"GPU {index}" + (f" ({names[0]})" if len(names) == 1 else "")
        readings = [(sample.t, each) for sample in samples for each in sample.gpus if each.index == index]
        held = [Series(f"rank {r}", r, [(t, _gib(each.processes.get(r))) for t, each in readings]) for r in users]
        used = Series("all processes", None, [(t, _gib(each.memory_used)) for t, each in readings])
        yield Track(f"{title} utilisation", "%", [Series("", None, [(t, each.utilization) for t, each in readings])])
        yield Track(f"{title} memory", "GiB", [used, *held])
        yield Track(f"{title} power", "W", [Series("", None, [(t, each.watts) for t, each in readings])])
    yield from _torch_memory(recording, start, end, most)
    for title, unit, column, scale in (("CPU", "%", 0, 1), ("memory", "GiB", 1, _GIB)):
        series = [
            Series(f"rank {n}", n, [(s.t, s.ranks[n][column] / scale if n in s.ranks else None) for s in samples])
            for n in range(len(recording.ranks))
        ]
        yield Track(f"ranks' {title}", unit, series)


def _torch_memory(recording: Recording, start: float, end: float, most: int) -> Iterator[Track]:
    simulated = recording.manifest.simulated_gpus
    titles = (
        {"allocated": "simulated GPU memory"}
        if simulated
        else {name: f"torch {name}" for name in ("allocated", "reserved")}
    )
    for field, title in titles.items():
        series: dict[tuple[int, str], Points] = {}
        for rank in recording.ranks:
            for event in within(rank.gpu_memory, start, end, most):
                series.setdefault((rank.number, event.device), []).append((event.t, getattr(event, field) / 2**20))
        if series:
            yield Track(title, "MiB", [Series(f"rank {n} on {device}", n, p) for (n, device), p in series.items()])


def _gib(nbytes: int | None) -> float | None:
    return None if nbytes is None else nbytes / _GIB


def gpu_note(recording: Recording) -> str:
    if recording.manifest.simulated_gpus:
        return "The GPUs are simulated: their memory is shown, and they have no utilisation or power."
    measured = any(sample.gpus for sample in recording.samples[:1]) or any(r.gpu_memory for r in recording.ranks)
    return "" if measured else "No GPU was found, so there are no GPU tracks."


def busy_only_waiting(recording: Recording) -> list[str]:
    """NVML counts the time in which any kernel runs, and NCCL's kernel runs for as long as it waits."""
    notes = []
    for sample in recording.samples[-1:]:
        for gpu in sample.gpus:
            ranks = [recording.ranks[number] for number in _users(recording, gpu) if number < len(recording.ranks)]
            waiting = [rank for rank in ranks if rank.waits_for and rank.now.wait and rank.now.wait.since < sample.t]
            if (gpu.utilization or 0) >= _BUSY and waiting and len(waiting) == len(ranks):
                notes.append(
                    f"GPU {gpu.index} reads {gpu.utilization}% only because rank {waiting[0].number} waits in "
                    f"{waiting[0].waits_for[0].call.op}: a waiting collective keeps it busy, but no work is being done."
                )
    return notes
