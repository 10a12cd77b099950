"""Forgets the middle of a long run, and keeps its counts and a coarse timeline.

A live job does so to stay within a fixed size. A recording whose files have dropped their middles needs it too, since
each rank has dropped a slightly different stretch.
"""

import math
import statistics
from bisect import bisect_left, bisect_right
from itertools import islice
from typing import TypeVar

from distdebug.recording import folding
from distdebug.recording.events import Event, GpuMemory
from distdebug.recording.model import Recording
from distdebug.recording.ops import Channel, Op, count_stacks
from distdebug.recording.phase_totals import archive
from distdebug.recording.phases import Range
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import CREATIONS, TRANSFERS
from distdebug.recording.summary import MOST_NEEDED

Timed = TypeVar("Timed", bound=Event)

MOST_RECORDS = 100_000
"""The most ops, steps and FSDP transitions that a live job keeps, for all ranks together."""
_SHARE_OF_START = 0.1
_MOST_SAMPLES = 32_000
_MOST_OLD_SPANS = 400
_MOST_OF_A_KIND = 100


def trim(recording: Recording) -> None:
    """If the recording has grown too large, forget the older half of what follows its start."""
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
    times = [op.start for rank in ranks for op in rank.ops] + [step.t for rank in ranks for step in rank.run.steps]
    times += [each.start for rank in ranks for each in (*rank.phases.training, *rank.phases.spans)]
    times = sorted(t for t in times if t >= recording.trimmed) or [recording.trimmed]
    _forget(recording, recording.kept_until or times[int(len(times) * _SHARE_OF_START)], statistics.median(times))
    recording.call_keys.clear()
    for rank in ranks:
        others, half = rank.run.others, _MOST_OF_A_KIND // 2
        rank.run.others = {kind: each[:half] + each[half:][-_MOST_OF_A_KIND:] for kind, each in others.items()}
        rank.calls = dict(islice(rank.calls.items(), max(len(rank.calls) - MOST_NEEDED, 0), None))
        rank.plans.clear()
    # What cannot be dropped, such as ops that never pair up, must not make every call do all this.
    recording.trim_at = _size(ranks) + MOST_RECORDS // 4


def line_up(recording: Recording) -> None:
    """Forget on every rank the stretch that any rank's files have dropped."""
    if cut := [rank.phases for rank in recording.ranks if rank.phases.archived_until]:
        _forget(recording, min(it.archived_since for it in cut), max(it.archived_until for it in cut))


def _size(ranks: list[Rank]) -> int:
    steps = sum(max(len(rank.run.steps), len(rank.phases.training) + len(rank.phases.spans)) for rank in ranks)
    return steps + sum(len(rank.ops) + len(rank.fsdp.changes) for rank in ranks)


def _forget(recording: Recording, start: float, end: float) -> None:
    recording.kept_until, recording.trimmed = start, end
    for rank in recording.ranks:
        archive(rank, start, end)
    for channel in recording.channels.values():
        channel.slots = {seq: slot for seq, slot in channel.slots.items() if not _is_past(channel, slot, start, end)}
    for rank in recording.ranks:
        _forget_on(rank, start, end)
    _line_up_transitions(recording.ranks)


def _is_past(channel: Channel, slot: dict[int, Op], start: float, end: float) -> bool:
    first = next(iter(slot.values()))
    needed = 1 if first.channel is not channel else 2 if first.call.op in TRANSFERS else len(first.group.members)
    if len(slot) >= needed:
        is_past = all(op.end is not None and start < op.start < end for op in slot.values())
    else:
        is_past = len(channel.issued(first.seq)) >= needed and all(op.end is not None for op in slot.values())
    return is_past and first.call.op not in CREATIONS


def _forget_on(rank: Rank, start: float, end: float) -> None:
    run, phases = rank.run, rank.phases
    run.dropped_ops += count_stacks([op for op in run.ops if op.seq not in op.channel.slots])
    # New lists, since views that were made earlier hold the old ones.
    rank.ops = [op for op in rank.ops if op.seq in op.channel.slots]
    run.ops = [op for op in run.ops if op.seq in op.channel.slots]
    early, late = bisect_right(run.steps, start, key=_time), bisect_left(run.steps, end, key=_time)
    run.folded_steps = folding.fold(run.folded_steps + run.steps[early:late])
    run.steps = run.steps[:early] + run.steps[max(early, late) :]
    rank.forget_transitions(bisect_left(rank.fsdp.changes, end, key=lambda change: change.t))
    phases.training = [it for it in phases.training if it.end is None or it.end > end or it.start < start]
    phases.microbatches = [it for it in phases.microbatches if not start < it.t <= end]
    phases.spans = _longest(phases.spans, start, end)


def _time(event: Event) -> float:
    return event.t


def _line_up_transitions(ranks: list[Rank]) -> None:
    """Ranks with the same units are compared transition by transition, so they have to begin at the same one."""
    alike: dict[frozenset[str], list[Rank]] = {}
    for rank in ranks:
        alike.setdefault(frozenset(unit.path for unit in rank.fsdp.units.values()), []).append(rank)
    for peers in alike.values():
        most = max(rank.run.dropped_transitions for rank in peers)
        for rank in peers:
            if 0 < (more := most - rank.run.dropped_transitions) < len(rank.fsdp.changes) - rank.run.first_change:
                rank.forget_transitions(rank.run.first_change + more)


def _longest(spans: list[Range], start: float, end: float) -> list[Range]:
    early, late = (bisect_left(spans, t, key=lambda span: span.start) for t in (start, end))
    kept = sorted(spans[early:late], key=lambda span: span.start - (span.end or math.inf))[:_MOST_OLD_SPANS]
    return spans[:early] + sorted(kept, key=lambda span: span.start) + spans[late:]


def _peaks(events: list[GpuMemory], spacing: float) -> list[GpuMemory]:
    """Keep each GPU's highest reading from each stretch of `spacing` seconds."""
    rising = sorted(events, key=lambda event: event.allocated)
    return sorted({(each.device, each.t // spacing): each for each in rising}.values(), key=_time)


def _spaced(events: list[Timed], spacing: float) -> list[Timed]:
    """Keep one event from each stretch of `spacing` seconds."""
    return list({event.t // spacing: event for event in events}.values())
