"""Keeps a live job's model within a fixed size, by forgetting its oldest details. The files keep everything."""

import math
import statistics
from bisect import bisect_left
from itertools import islice
from typing import TypeVar

from distdebug.recording.events import Event, GpuMemory
from distdebug.recording.model import Recording
from distdebug.recording.ops import Channel, Op
from distdebug.recording.phase_totals import archive
from distdebug.recording.phases import Range
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import CREATIONS, TRANSFERS

Timed = TypeVar("Timed", bound=Event)

MOST_RECORDS = 100_000
"""The most ops, steps and FSDP transitions that are kept, for all ranks together."""
_MOST_SAMPLES = 32_000
_MOST_OLD_SPANS = 400
_MOST_CALLS = 10_000
"""As many calls as a rank's probe caches, so that no later op refers to a forgotten one."""
_MOST_OF_A_KIND = 100


def trim(recording: Recording) -> None:
    ranks = recording.ranks
    samples, most = recording.samples, _MOST_SAMPLES // len(ranks)
    if len(samples) > most:
        recording.sample_spacing = spacing = 2 * (samples[-1].t - samples[0].t) / most or 1.0
        recording.samples = _spaced(samples, spacing)
        for rank in ranks:
            rank.gpu_memory = _peaks(rank.gpu_memory, spacing)
            phases = rank.phases
            phases.lines, phases.descheduled = phases.lines[-most:], phases.descheduled[-most:]
    if _size(ranks) < max(recording.trim_at, MOST_RECORDS):
        return
    cuts = _cuts(recording)
    recording.trimmed = max(cuts)
    recording.call_keys.clear()
    for rank, cut in zip(ranks, cuts, strict=True):
        archive(rank, cut)
    for channel in recording.channels.values():
        channel.slots = {seq: slot for seq, slot in channel.slots.items() if not _is_past(channel, slot, cuts)}
    for rank, cut in zip(ranks, cuts, strict=True):
        _trim_rank(rank, cut)
    # What cannot be dropped, such as ops that never pair up, must not make every call do all this.
    recording.trim_at = _size(ranks) + MOST_RECORDS // 4


def _size(ranks: list[Rank]) -> int:
    steps = sum(max(len(rank.run.steps), len(rank.phases.training) + len(rank.phases.spans)) for rank in ranks)
    return steps + sum(len(rank.ops) + len(rank.fsdp.changes) for rank in ranks)


def _cuts(recording: Recording) -> list[float]:
    """Choose a time about halfway for each rank, at one collective if possible, so that counts stay comparable."""
    ranks = recording.ranks
    times = [op.start for rank in ranks for op in rank.ops] + [step.t for rank in ranks for step in rank.run.steps]
    times += [each.start for rank in ranks for each in (*rank.phases.training, *rank.phases.spans)]
    middle = statistics.median([t for t in times if t >= recording.trimmed] or [recording.trimmed])
    ops = ranks[0].ops
    first = bisect_left(ops, middle, key=lambda op: op.start)
    meeting = next((op.slot for op in ops[first : first + 100] if len(op.slot) == len(ranks)), None)
    return [meeting[rank.number].start if meeting else middle for rank in ranks]


def _is_past(channel: Channel, slot: dict[int, Op], cuts: list[float]) -> bool:
    first = next(iter(slot.values()))
    needed = 1 if first.channel is not channel else 2 if first.call.op in TRANSFERS else len(first.group.members)
    done = all(op.end is not None and op.start < cuts[op.rank] for op in slot.values())
    return done and len(slot) >= needed and first.call.op not in CREATIONS


def _trim_rank(rank: Rank, cut: float) -> None:
    run, phases = rank.run, rank.phases
    # New lists, since views that were made earlier hold the old ones.
    rank.ops = [op for op in rank.ops if op.seq in op.channel.slots]
    run.ops = [op for op in run.ops if op.seq in op.channel.slots]
    old = bisect_left(run.steps, cut, key=lambda step: step.t)
    going_on = {step.name for step in run.steps[old:] if step.kind in ("batch", "exhausted")}
    run.steps = [step for step in run.steps[:old] if step.kind == "loader" and step.name in going_on] + run.steps[old:]
    run.others = {kind: events[-_MOST_OF_A_KIND:] for kind, events in run.others.items()}
    changes = bisect_left(rank.fsdp.changes, cut, key=lambda change: change.t)
    rank.fsdp.changes, run.first_change = rank.fsdp.changes[changes:], max(run.first_change - changes, 0)
    phases.training = [each for each in phases.training if each.end is None or each.end > cut]
    phases.microbatches = [each for each in phases.microbatches if each.t > cut]
    phases.spans = _longest(phases.spans, cut)
    rank.calls = dict(islice(rank.calls.items(), max(len(rank.calls) - _MOST_CALLS, 0), None))
    rank.plans.clear()


def _longest(spans: list[Range], cut: float) -> list[Range]:
    old = bisect_left(spans, cut, key=lambda span: span.start)
    kept = sorted(spans[:old], key=lambda span: span.start - (span.end or math.inf))[:_MOST_OLD_SPANS]
    return sorted(kept, key=lambda span: span.start) + spans[old:]


def _peaks(events: list[GpuMemory], spacing: float) -> list[GpuMemory]:
    """Keep each GPU's highest reading from each stretch of `spacing` seconds."""
    rising = sorted(events, key=lambda event: event.allocated)
    return sorted({(each.device, each.t // spacing): each for each in rising}.values(), key=lambda event: event.t)


def _spaced(events: list[Timed], spacing: float) -> list[Timed]:
    """Keep one event from each stretch of `spacing` seconds."""
    return list({event.t // spacing: event for event in events}.values())
