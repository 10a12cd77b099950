"""Measurements over time: the GPUs', and each rank's CPU and memory."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from distdebug.recording import events as ev
from distdebug.recording.model import Recording
from distdebug.text.words import listing, size, spans, who

Points = list[tuple[float, float | None]]
"""Times and values, with None for a reading that was not available."""
Timed = TypeVar("Timed", bound=ev.Event)

_BYTES = "B"
_BUSY = 90
_NVML_PERIOD = 1.0
"""NVML's utilisation looks back at most this many seconds."""
_LEAD_IN = 0.4
_GAP = 5.0
"""A line breaks after so many seconds without a sample, because nothing is sampled between runs."""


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
    peak: float | None
    """The highest reading before any downsampling, or None if there is no reading at all."""


class _Readings(NamedTuple):
    name: str
    rank: int | None
    slots: list[tuple[float, slice]]
    values: Sequence[float | None]


def tracks(recording: Recording, start: float, end: float, most: int, zero: float) -> Iterator[Track]:
    """Yield the tracks between two times. Each series has at most about `most` points, timed from `zero`."""
    samples = _within(recording.samples, start, end)
    slots = _slots([sample.t - zero for sample in samples], most, max(_GAP, 3 * recording.sample_spacing))
    yield from _gpu_tracks(recording, samples, slots)
    yield from _torch_memory(recording, start, end, most, zero)
    usage = [[sample.ranks.get(rank.number, (None, None)) for sample in samples] for rank in recording.ranks]
    for column, (title, unit) in enumerate((("CPU of each rank", "%"), ("RAM of each rank", _BYTES))):
        lines = [_Readings(f"rank {n}", n, slots, [each[column] for each in used]) for n, used in enumerate(usage)]
        yield _track(title, unit, lines)


def _within(events: Sequence[Timed], start: float, end: float) -> Sequence[Timed]:
    """Return the events between two times, and one more on each side so that lines reach the edges."""
    first = max(bisect_left(events, start, key=lambda event: event.t) - 1, 0)
    return events[first : bisect_left(events, end, key=lambda event: event.t) + 1]


def _slots(times: list[float], most: int, gap: float = float("inf")) -> list[tuple[float, slice]]:
    """Say which readings each point stands for. An empty slice breaks the line."""
    step = max(-(-len(times) // most), 1)
    breaks = [index for index, (a, b) in enumerate(pairwise(times), 1) if b - a > gap]
    slots = []
    for first, last in pairwise([0, *breaks, len(times)]):
        slots += [(times[first - 1], slice(0))] if first else []
        parts = (slice(index, min(index + step, last)) for index in range(first, last, step))
        slots += [(times[part.stop - 1], part) for part in parts]
    return [(round(t, 3), part) for t, part in slots]


def _track(title: str, unit: str, lines: list[_Readings]) -> Track:
    """Downsample readings into a track. Rates are averaged, and memory keeps its peaks, which are what runs out."""
    memory = unit == _BYTES
    peak, scale = max((value for line in lines for value in line.values if value is not None), default=None), 1
    if memory:
        unit, scale = ("GiB", 2**30) if (peak or 0) >= 2**30 else ("MiB", 2**20)

    def point(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return round((max(known) if memory else sum(known) / len(known)) / scale, 3) if known else None

    series = [Series(line.name, line.rank, [(t, point(line.values[s])) for t, s in line.slots]) for line in lines]
    return Track(title, unit, series, peak and peak / scale)


def _users(recording: Recording, gpu: ev.GpuReading) -> dict[int, str]:
    """Map the ranks on a GPU to their names for it. NVML's index is not CUDA's, so the UUID is compared."""
    named = {r.number: m.device for r in recording.ranks for m in r.gpu_memory[-8:] if gpu.uuid and m.uuid == gpu.uuid}
    return {**dict.fromkeys(gpu.processes, ""), **named}


def _gpus(recording: Recording) -> dict[int, ev.GpuReading]:
    """Return the GPUs that ranks use, or else all, each with a reading from a time when it still answered."""
    samples = recording.samples
    known: dict[int, ev.GpuReading] = {}
    for gpu in (gpu for sample in (*samples[:: len(samples) // 32 + 1], *samples[-1:]) for gpu in sample.gpus):
        if gpu.index not in known or (gpu.uuid and len(gpu.processes) >= len(known[gpu.index].processes)):
            known[gpu.index] = gpu
    return {index: gpu for index, gpu in known.items() if _users(recording, gpu)} or known


def _gpu_tracks(
    recording: Recording, samples: Sequence[ev.Sampled], slots: list[tuple[float, slice]]
) -> Iterator[Track]:
    """Yield NVML's tracks, with one line for each GPU in the colour of its rank."""
    gpus = _gpus(recording)
    by_index = [{each.index: each for each in sample.gpus} for sample in samples] if gpus else []
    busy, used, power, held = [], [], [], []
    for index, gpu in gpus.items():
        users = _users(recording, gpu)
        readings = [each.get(index) or ev.GpuReading(index) for each in by_index]
        # A rank may keep a stray context on another's GPU, so the owner is the one that holds most.
        owner = max(users, key=lambda rank: gpu.processes.get(rank) or 0, default=None)
        name = f"GPU {index}"
        if owner is not None:
            name += f" ({users[owner]} of rank {owner})" if users[owner] else f" (rank {owner})"
        busy.append(_Readings(name, owner, slots, [each.utilization for each in readings]))
        used.append(_Readings(name, owner, slots, [each.memory_used for each in readings]))
        power.append(_Readings(name, owner, slots, [each.watts for each in readings]))
        for rank in sorted(users):
            nbytes = [each.processes.get(rank) for each in readings]
            held.append(_Readings(f"rank {rank} on GPU {index}", rank, slots, nbytes))
    if gpus:
        totals = {gpu.memory_total for gpu in gpus.values() if gpu.memory_total}
        capacity = f" out of {size(totals.pop())}" if len(totals) == 1 else ""
        yield _track("GPU utilisation", "%", busy)
        yield _track("GPU power", "W", power)
        yield _track(f"GPU memory in use{capacity}", _BYTES, used)
    if held:
        yield _track("GPU memory of each rank", _BYTES, held)


def _torch_memory(recording: Recording, start: float, end: float, most: int, zero: float) -> Iterator[Track]:
    allocated, reserved = [], []
    for rank in recording.ranks:
        by_device: dict[str, list[ev.GpuMemory]] = {}
        for event in _within(rank.gpu_memory, start, end):
            by_device.setdefault(event.device, []).append(event)
        for device, events in by_device.items():
            # A reading is the peak of the time before it, which has no point to start from if it is the first.
            if events[0] is rank.gpu_memory[0] and events[0].t > zero:
                events.insert(0, replace(events[0], t=max(events[0].t - _LEAD_IN, zero)))
            line = f"rank {rank.number} on {device}", rank.number, _slots([each.t - zero for each in events], most)
            allocated.append(_Readings(*line, [each.allocated for each in events]))
            reserved.append(_Readings(*line, [each.reserved for each in events]))
    if allocated and recording.manifest.simulated_gpus:
        yield _track("Simulated GPU memory", _BYTES, allocated)
    elif allocated:
        yield _track("Allocated by torch", _BYTES, allocated)
        yield _track("Reserved by torch", _BYTES, reserved)


def gpu_notes(recording: Recording) -> list[str]:
    """Explain why a GPU track or line is missing."""
    if recording.manifest.simulated_gpus:
        return ["The GPUs are simulated: their memory is shown, and they have no utilisation or power."]
    gpus = _gpus(recording)
    if not gpus and any(rank.gpu_memory for rank in recording.ranks):
        return ["NVML gave no readings, so only torch's own GPU memory is shown."]
    if not gpus:
        return ["No GPU was found, so there are no GPU tracks." if recording.samples else "No readings were taken."]
    lost = [gpu.index for gpu in recording.samples[-1].gpus if gpu.index in gpus and gpu == ev.GpuReading(gpu.index)]
    notes = [f"{_named(lost)} stopped answering NVML: see nvidia-smi and dmesg."] if lost else []
    for field, word in (("utilization", "utilisation"), ("watts", "power"), ("memory_used", "memory")):
        if without := [index for index, gpu in gpus.items() if gpu.uuid and getattr(gpu, field) is None]:
            notes.append(f"NVML gives no {word} for {_named(without)}.")
    return notes


def _named(indices: list[int]) -> str:
    return f"GPU{'s' * (len(indices) > 1)} {spans(indices)}"


def busy_only_waiting(recording: Recording) -> list[str]:
    """Name the GPUs that only look busy: NVML counts any running kernel, and NCCL's runs for as long as it waits."""
    busy, ops = {}, []
    for sample in recording.samples[-1:]:
        for gpu in (gpu for gpu in sample.gpus if (gpu.utilization or 0) >= _BUSY):
            ranks = [recording.ranks[number] for number in _users(recording, gpu) if number < len(recording.ranks)]
            stopped = [r for r in ranks if r.waits_for and r.run.wait and r.run.wait.since <= sample.t - _NVML_PERIOD]
            # Neither gloo nor an op that was held back runs a kernel.
            spinning = [op for r in stopped for op in r.waits_for if "nccl" in op.group.backend and not op.held]
            if spinning and len(stopped) == len(ranks):
                busy[gpu.index] = gpu.utilization or 0
                ops += spinning
    if not busy:
        return []
    low, high = min(busy.values()), max(busy.values())
    return [
        f"{_named(list(busy))} {'read' if len(busy) > 1 else 'reads'} {f'{low}-' * (low < high)}{high}% only because "
        f"{who((op.rank for op in ops), 'waits', 'wait')} in {listing(sorted({op.call.op for op in ops}))}: "
        "a waiting collective keeps a GPU busy, but no work is being done."
    ]
