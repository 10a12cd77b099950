"""Finds where the checksums of a parameter first differ between ranks, leaving out drift that is deliberate."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache

from distdebug.diagnose import parallelism
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import innermost
from distdebug.recording import events as ev
from distdebug.recording.checks import OptimizerHistory
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks

_SCRATCH_OPTIMIZERS = 3
"""A line that makes so many, for parameters outside DDP, serves an inner loop such as meta-learning's."""


@dataclass
class Drift:
    """The first check at which one parameter differed."""

    trail: OptimizerHistory
    index: int
    step: int
    prints: dict[int, ev.StepChecksums]
    first: Rank

    @property
    def replica(self) -> ev.Replica:
        return self.trail.watched[self.first.number].replicas[self.index]

    @property
    def own(self) -> ev.StepChecksums:
        return self.prints[self.first.number]

    def sides(self, key: Callable[[ev.StepChecksums], Hashable]) -> list[tuple[list[int], ev.StepChecksums]]:
        """Smallest first."""
        return sorted(group_ranks(self.prints, key), key=lambda side: len(side[0]))

    @property
    def differed_before(self) -> bool:
        return len(self.sides(lambda prints: prints.before[self.index])) > 1

    @property
    def split(self) -> list[tuple[list[int], ev.StepChecksums]]:
        before = self.differed_before
        return self.sides(lambda prints: (prints.before if before else prints.after)[self.index])

    def stack(self, site: int | None) -> ev.Stack:
        return self.first.sites.get(site or 0, ())


def first_drift(job: Analysis) -> Drift | None:
    drifts = (drift for trail in job.recording.checks.optimizers.values() for drift in _drifts(job, trail))
    return min(drifts, key=lambda drift: drift.own.t, default=None)


def _drifts(job: Analysis, trail: OptimizerHistory) -> Iterator[Drift]:
    """The earliest that is not deliberate."""
    deliberate: set[str] = set()
    has_groups = cache(lambda rank: bool(parallelism.data_parallel_groups(job.ranks[rank])))
    for step, index in sorted((min(steps), index) for index, steps in trail.differing.items()):
        for ranks, _ in group_ranks({rank: trail.watched[rank].replicas[index].group for rank in trail.steps[step]}):
            drift = Drift(trail, index, step, {n: trail.steps[step][n] for n in ranks}, job.ranks[ranks[0]])
            if drift.replica.sync in deliberate or len(drift.split) < 2:
                continue
            began_apart = drift.replica.sync == "outside" and drift.differed_before and step == 1
            if began_apart and has_groups(ranks[0]):
                continue  # each rank has its own, such as an expert or a head for its task
            if not _is_deliberate(job, drift):
                yield drift
                return
            deliberate.add(drift.replica.sync)


def _is_deliberate(job: Analysis, drift: Drift) -> bool:
    rank, replica = drift.first, drift.replica
    sizes = [each.size for each in drift.trail.watched[rank.number].replicas]
    if parallelism.shares_weights(rank, sizes, drift.own.t):
        return True
    if replica.sync != "outside":
        return False
    checks, own = job.recording.checks, drift.trail.watched[rank.number]
    watched = (trail.watched.get(rank.number) for trail in checks.optimizers.values())
    scratch = {innermost(drift.stack(each.site)) for each in watched if each and each.nth + 1 >= _SCRATCH_OPTIMIZERS}
    if innermost(drift.stack(own.site)) in scratch:
        return True
    if any(each.sync == "by hand" for each in own.replicas):  # so this one's gradient was left out
        return bool(parallelism.model_parallel_groups(rank))
    if any(parallelism.own_exchanges(rank)):
        return True
    if parallelism.data_parallel_groups(rank):
        return False
    # With nothing wrapped, only a sampler that splits the data shows that one model was meant.
    splits_data = checks.passes and not (checks.fed and all(map(checks.feeds_alike, checks.fed)))
    is_sweep = len(drift.sides(lambda prints: prints.rates)) > 1
    return not splits_data or is_sweep or parallelism.shares_objects(rank, sizes, drift.own.t)
