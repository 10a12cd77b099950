"""The first parameter whose replicas differ by accident. The rules of `Stage.DRIFT` say why they do."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.batches import seeds, split_batches
from distdebug.diagnose.describe import innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.recording import events as ev
from distdebug.recording.checks import OptimizerHistory
from distdebug.recording.ranks import Rank
from distdebug.text.words import capital, count, group_ranks, minority, ordinal, who

_SCRATCH_OPTIMIZERS = 3
"""A line that makes so many optimizers, for parameters outside DDP, serves an inner loop such as meta-learning's."""

Sides = list[tuple[list[int], ev.StepChecksums]]


@dataclass
class Drift:
    """The first checked step at which one parameter differed between the ranks."""

    job: Analysis
    history: OptimizerHistory
    index: int
    step: int
    checksums: dict[int, ev.StepChecksums]
    first: Rank

    @property
    def optimizer(self) -> ev.OptimizerParameters:
        return self.history.parameters[self.first.number]

    @property
    def replica(self) -> ev.Replica:
        return self.optimizer.replicas[self.index]

    @property
    def group(self) -> ev.Group | None:
        """The group along which the parameter should be equal. None if it should be equal on all ranks."""
        return self.job.topology.group(self.first.number, self.replica.group)

    @property
    def own(self) -> ev.StepChecksums:
        """The first rank's checksums."""
        return self.checksums[self.first.number]

    def sides(self, key: Callable[[ev.StepChecksums], Hashable]) -> Sides:
        """Group the ranks by something in their checksums, smallest group first."""
        return sorted(group_ranks(self.checksums, key), key=lambda side: len(side[0]))

    @property
    def differed_before(self) -> bool:
        return len(self.sides(lambda sums: sums.before[self.index])) > 1

    @property
    def gradients_differ(self) -> bool:
        return len(self.sides(lambda sums: sums.gradients[self.index])) > 1

    @property
    def versions(self) -> Sides:
        """The ranks, grouped by their value of the parameter."""
        before = self.differed_before
        return self.sides(lambda sums: (sums.before if before else sums.after)[self.index])

    @property
    def elsewhere(self) -> list[int]:
        """The ranks of other groups whose copies of the parameter parted in the same step."""
        sums = self.history.steps[self.step]
        groups = {n: self.history.parameters[n].replicas[self.index].group for n in sums.keys() - self.checksums.keys()}
        others = (replace(self, checksums={n: sums[n] for n in ranks}).versions for ranks, _ in group_ranks(groups))
        return [rank for sides in others if len(sides) > 1 for rank in minority(ranks for ranks, _ in sides)]

    @property
    def last_equal(self) -> int:
        """The previous step that was checked, or 0."""
        return max((step for step in self.history.steps if step < self.step), default=0)

    @property
    def began_apart(self) -> bool:
        return self.differed_before and self.step == 1

    def stack(self, site: int | None) -> ev.Stack:
        return self.first.sites.get(site or 0, ())

    def line(self, site: int | None) -> ev.Frame | None:
        return innermost(self.stack(site))

    def explain(self, why: str, hint: str, lines: Iterable[ev.Frame | None] = ()) -> Explanation:
        """Say which parameter differs, on which ranks and since when, and then why."""
        versions = self.versions
        odd = minority(ranks for ranks, _ in versions)
        between = (
            f"between {who(odd)}" if len(odd) == len(self.checksums) else f"on {who(odd)} from {who(versions[-1][0])}"
        )
        if self.group and self.group.dimension:
            between = f"along {self.group.dimension}, {between},"
        equal = self.last_equal
        when = f"{'before' if self.differed_before else 'after'} the {ordinal(self.step)} step"
        when += f" (it was equal after the {ordinal(equal)})" if equal and self.differed_before else ""
        names = {self.optimizer.replicas[at].name for at, steps in self.history.differing.items() if self.step in steps}
        if others := len(names) - 1:
            why += f" {capital(count(others, 'more parameter'))} differed by then."
        summary = f"the replicas have drifted apart: `{self.replica.name}` differs {between} {when}."
        if elsewhere := self.elsewhere:
            why += f" The same happened on {who(elsewhere)}."
        return quoting(sorted(odd + elsewhere), summary, why, hint, [*lines, self.line(self.own.site)])


def find_drift(job: Analysis) -> list[Drift]:
    drifts = (drift for history in job.recording.checks.optimizers.values() for drift in _first_drift(job, history))
    return sorted(drifts, key=lambda drift: drift.own.t)[:1]


def _first_drift(job: Analysis, history: OptimizerHistory) -> Iterator[Drift]:
    deliberate: set[str] = set()
    is_data_parallel = cache(lambda rank: bool(job.topology.data_parallel_groups(rank)))
    is_personal = cache(lambda rank: _is_personal(job, rank, history.parameters[rank]))
    for step, index in sorted((min(steps), index) for index, steps in history.differing.items()):
        groups = {rank: history.parameters[rank].replicas[index].group for rank in history.steps[step]}
        for ranks, _ in group_ranks(groups):
            drift = Drift(job, history, index, step, {n: history.steps[step][n] for n in ranks}, job.ranks[ranks[0]])
            if drift.replica.sync in deliberate or len(drift.versions) < 2:
                continue
            is_beside = drift.replica.sync == "outside" and drift.began_apart and is_data_parallel(ranks[0])
            if is_beside and is_personal(ranks[0]):
                continue
            if not _is_deliberate(drift):
                yield drift
                return
            deliberate.add(drift.replica.sync)


def _is_personal(job: Analysis, rank: int, optimizer: ev.OptimizerParameters) -> bool:
    """Whether parameters that began apart beside a wrapped model are each rank's own, as a head for its task is."""
    stack = job.ranks[rank].sites[optimizer.site]
    by_rank = [it for it in seeds(job, stack, by_rank=True) if "Generator" not in job.source.statement(it).calls]
    if not by_rank:
        return False
    # One seed for each rank at the top of a program is for its data. A change of seed is for what is built next.
    made = innermost(stack)
    shared = seeds(job, stack, by_rank=False)
    reseeded = made and any(
        it.file == to.file == made.file and it.line < to.line < made.line for it in shared for to in by_rank
    )
    return bool(reseeded) or all(each.sync == "outside" for each in optimizer.replicas)


def _is_deliberate(drift: Drift) -> bool:
    rank, topology, checks = drift.first.number, drift.job.topology, drift.job.recording.checks
    sizes = [each.size for each in drift.optimizer.replicas]
    if topology.guess_averages_weights(rank, sizes, drift.own.t):
        return True
    if drift.replica.sync == "unplanned":
        # Different batches are the cause, and are reported as such. Or the program has split this layer by hand.
        is_effect = not drift.began_apart and bool(split_batches(drift.job))
        return is_effect or bool(drift.group and topology.guess_is_split_by_hand(rank, drift.group))
    if drift.replica.sync != "outside":
        return False
    optimizers = filter(None, (history.parameters.get(rank) for history in checks.optimizers.values()))
    scratch = {drift.line(each.site) for each in optimizers if each.nth + 1 >= _SCRATCH_OPTIMIZERS}
    if drift.line(drift.optimizer.site) in scratch:
        return True
    if any(each.sync == "by hand" for each in drift.optimizer.replicas):  # so this one's gradient was left out
        return bool(topology.model_parallel_groups(rank) or topology.guess_model_parallel_groups(rank))
    if topology.guess_exchanges_by_hand(rank, drift.group.members if drift.group else ()):
        return True
    if topology.data_parallel_groups(rank):
        return False
    # With nothing wrapped, only a sampler that splits the data shows that one model was meant.
    splits_data = checks.epochs and not (checks.inputs and all(map(checks.has_same_inputs, checks.inputs)))
    one_model = splits_data or (drift.group and not drift.differed_before)  # or a mesh along which it began equal
    is_sweep = len(drift.sides(lambda sums: sums.rates)) > 1
    return not one_model or is_sweep or topology.guess_sends_state_dicts(rank, sizes, drift.own.t)
