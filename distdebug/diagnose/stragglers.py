"""Which ranks the others keep waiting for, from the times at which each came to each collective."""

from collections import defaultdict
from dataclasses import dataclass, field

from distdebug.diagnose.analysis import Analysis
from distdebug.recording import wait_times
from distdebug.recording.ops import Op
from distdebug.recording.phase_totals import near
from distdebug.recording.signatures import CREATIONS, TRANSFERS

# A loss has to be repeated, long enough to matter, and a good part of the run.
FEWEST_TIMES = 5
LEAST_SECONDS = 1.0
LEAST_SHARE = 0.25
_NOTICEABLE = 0.01
_TIMES_LATER = 2.3
"""How many times as late as the ranks that wait for it a straggler is. Ranks that take turns are equally late."""


@dataclass(frozen=True)
class Stragglers:
    lost: dict[int, float]
    """The seconds that the others waited for each straggler."""
    on_gpu: set[int]
    """The stragglers whose hosts were in time."""
    start: float
    end: float


@dataclass
class _Arrivals:
    """The stretches in which a rank kept others waiting, and those in which it waited."""

    late: list[tuple[float, float]] = field(default_factory=list)
    waiting: list[tuple[float, float]] = field(default_factory=list)
    late_on_gpu: float = 0.0


def arrival(op: Op) -> float:
    """Return when a rank came to an op. A GPU may come long after its host, whose times then say nothing."""
    return op.reached or op.start


def find_stragglers(job: Analysis, since: float) -> Stragglers | None:
    arrivals, start, end = _arrivals(job, since)
    if not arrivals:
        return None
    waited = {rank: sum(_lengths(each.waiting)) for rank, each in arrivals.items()}
    delays = {rank: _lengths(each.late) for rank, each in arrivals.items()}
    promptest = max(waited, key=waited.__getitem__)
    queued = {rank: job.ranks[rank].phases.seconds_descheduled(start, end) for rank in arrivals}
    lost = {}
    for rank, times in delays.items():
        # A rank that is late because it waited for a third one has waited as much as the rest.
        seconds = min(sum(times), waited[promptest] - waited[rank])
        # Time without a CPU core is the doing of a loaded machine, and not of the rank.
        own = seconds - max(queued[rank] - queued[promptest], 0)
        repeated = len(times) >= FEWEST_TIMES and max(times) < sum(times) / 2
        usually = sum(times) > _TIMES_LATER * sum(delays[promptest])
        if repeated and usually and own >= max(LEAST_SECONDS, LEAST_SHARE * (end - start)):
            lost[rank] = seconds
    on_gpu = {rank for rank in lost if arrivals[rank].late_on_gpu > sum(delays[rank]) / 2}
    return Stragglers(dict(sorted(lost.items())), on_gpu, start, end) if lost else None


def _lengths(stretches: list[tuple[float, float]]) -> list[float]:
    return [end - start for start, end in wait_times.union(stretches)]


def _arrivals(job: Analysis, since: float) -> tuple[dict[int, _Arrivals], float, float]:
    """Return who waited for whom, and the times of the first and the last arrival at an op."""
    stood_still: dict[Op, float] = {}
    for rank in job.ranks:
        ops = rank.run.ops
        stood_still.update((op, t) for t, _, op in wait_times.waits(ops, near(ops, since, float("inf")), 0))
    found: dict[int, _Arrivals] = defaultdict(_Arrivals)
    start, end = float("inf"), 0.0
    for slot in job.slots():
        ops = list(slot.values())
        if slot.start < since or len(ops) < 2 or ops[0].call.op in CREATIONS or all(op.end is None for op in ops):
            continue
        last = max(map(arrival, ops))
        start, end = min(start, slot.start), max(end, last)
        waits = {op.rank: t for op in ops if (t := op.reached or stood_still.get(op)) and last - t > _NOTICEABLE}
        for number, t in waits.items():
            found[number].waiting.append((t, last))
        # Between the ends of a transfer, waiting is how a pipeline works.
        if waits and ops[0].call.op not in TRANSFERS:
            first = min(waits.values())
            for op in (op for op in ops if arrival(op) - first > _NOTICEABLE):
                found[op.rank].late.append((first, arrival(op)))
                found[op.rank].late_on_gpu += arrival(op) - max(first, op.start)
    return found, start, end
