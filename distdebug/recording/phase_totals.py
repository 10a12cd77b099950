"""How a rank's time was shared between the phases, in slots of equal length."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from distdebug.recording import wait_times
from distdebug.recording.events import PHASES, TimeSpent
from distdebug.recording.ops import Op
from distdebug.recording.phases import Phases, Range
from distdebug.recording.ranks import Rank

SUMMED = PHASES
NAMES = {"data": "data loading", "forward": "forward", "backward": "backward", "optimizer": "optimizer"}
NAMES |= {"wait": "waiting in a collective", "other": "other code"}
LOOK_BACK = 64
"""How many earlier ops are searched, since an op may be waited for long after later ones were issued."""
_START = attrgetter("start")
_MOST_ARCHIVED = 1024


def near(items: Sequence[Range] | Sequence[Op], start: float, end: float, back: int = 0) -> range:
    """The indices of the items that begin in a window, and of `back` earlier ones, which may reach into it."""
    return range(max(bisect_left(items, start, key=_START) - back, 0), bisect_right(items, end, key=_START))


def training(rank: Rank, start: float, end: float, now: float) -> Iterator[Range]:
    ranges = rank.phases.training
    return (ranges[i] for i in near(ranges, start, end, LOOK_BACK) if (ranges[i].end or now) >= start)


def exclusive(rank: Rank, start: float, end: float, now: float) -> Iterator[tuple[str, float, float]]:
    """Yield the waits, what they leave of the known phases, and the other code between them all. No two overlap."""
    waits = wait_times.merged(rank.ops, near(rank.ops, start, end, LOOK_BACK), now)
    yield from (("wait", *wait) for wait in waits)
    phases = [(each.kind, each.start, each.end or now) for each in training(rank, start, end, now)]
    yield from _without(phases, waits, start)
    # A rank whose record just stops may have done anything since.
    last = min(now, rank.last_heard) if rank.vanished or rank.stopped else now
    runs = (rank.phases.running[index] for index in near(rank.phases.running, start, end, 1))
    known = wait_times.union([*waits, *(phase[1:] for phase in phases)])
    yield from _without([("other", run.start, min(run.end or last, end)) for run in runs], known, start)


def _without(
    ranges: list[tuple[str, float, float]], holes: list[tuple[float, float]], start: float
) -> Iterator[tuple[str, float, float]]:
    """Yield what is left of ranges after `start`, outside the holes. Both lists are in order."""
    reached, following = start, 0
    for kind, since, until in ranges:
        reached = max(reached, since)
        while following < len(holes) and holes[following][0] < until:
            if reached < holes[following][0]:
                yield kind, reached, holes[following][0]
            reached = max(reached, holes[following][1])
            following += 1
        if reached < until:
            yield kind, reached, until
            reached = until


def _pieces(start: float, end: float, slot: float) -> Iterator[tuple[int, float]]:
    """The slots that a stretch falls in, each with its seconds there."""
    while start < end:
        index = int(start // slot)
        edge = min(end, (index + 1) * slot)
        yield index, edge - start
        start = edge


def archive(rank: Rank, start: float, end: float) -> None:
    """Keep the sums from `start` to `end`, for ranges and ops that are about to be forgotten."""
    phases = rank.phases
    new = [(start, phases.archived_since), (phases.archived_until, end)] if phases.archived_until else [(start, end)]
    _widen_archive(phases, start, end)
    for first, last in new:
        for kind, since, until in exclusive(rank, first, last, last):
            for index, seconds in _pieces(max(since, first), min(until, last), phases.archive_slot):
                phases.archive.setdefault(index, [0.0] * len(SUMMED))[SUMMED.index(kind)] += seconds


def archive_dropped(phases: Phases, spent: TimeSpent) -> None:
    """Take in the sums of a stretch that a rank's files have dropped."""
    _widen_archive(phases, spent.since, spent.t)
    for index, seconds in _pieces(spent.since, spent.t, phases.archive_slot):
        shares = (each * seconds / (spent.t - spent.since) for each in spent.seconds)
        phases.archive[index] = _added(shares, phases.archive.get(index, [0.0] * len(SUMMED)))


def _widen_archive(phases: Phases, start: float, end: float) -> None:
    phases.archived_since = min(phases.archived_since or start, start)
    phases.archived_until = max(phases.archived_until, end)
    while phases.archived_until - phases.archived_since > _MOST_ARCHIVED * phases.archive_slot:
        finer, phases.archive, phases.archive_slot = phases.archive, {}, phases.archive_slot * 2
        for index, each in finer.items():
            phases.archive[index // 2] = _added(each, phases.archive.get(index // 2, [0.0] * len(SUMMED)))


def _added(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    return [a + b for a, b in zip(ours, theirs, strict=True)]


def sums(rank: Rank, zero: float, slot: float, slots: range, now: float) -> list[list[float]]:
    """Seconds in each phase for each slot. Past slots are kept, so that an update reads only what is new."""
    phases, kept = rank.phases, rank.phases.sums
    for index in (index for index in slots if (slot, index) not in kept):
        left, right = kept.get((slot / 2, 2 * index)), kept.get((slot / 2, 2 * index + 1))
        if left and right:
            kept[slot, index] = _added(left, right)
    new = {index: [0.0] * len(SUMMED) for index in slots if (slot, index) not in kept}
    if new:
        first, last = min(new) * slot, (max(new) + 1) * slot
        before, after = min(last, phases.archived_since - zero), max(first, phases.archived_until - zero)
        for low, high in (each for each in ((first, before), (after, last)) if each[0] < each[1]):
            for kind, start, end in exclusive(rank, zero + low, zero + high, now):
                for index, seconds in _pieces(max(start - zero, low), min(end - zero, high), slot):
                    if index in new:
                        new[index][SUMMED.index(kind)] += seconds
        for old, archived in phases.archive.items() if first < after else ():
            start = max(old * phases.archive_slot, phases.archived_since, zero) - zero
            end = min((old + 1) * phases.archive_slot, phases.archived_until) - zero
            for index, seconds in _pieces(max(start, first), min(end, last), slot):
                if index in new:
                    new[index] = _added(new[index], (each * seconds / (end - start) for each in archived))
    # A batch is recorded only as it ends, and a wait may be too.
    latest = [each.start for each in phases.training[-1:] or rank.ops[-1:]]
    settled = min([*(latest or [zero]), *(op.start for op in rank.unfinished.values())])
    kept.update({(slot, index): each for index, each in new.items() if zero + (index + 1) * slot <= settled})
    return [new.get(index) or kept[slot, index] for index in slots]
