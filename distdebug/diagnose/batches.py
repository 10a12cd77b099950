"""Finds ranks that compute one result together, but were given different batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from distdebug.diagnose.analysis import Analysis
from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.text.words import group_ranks

_SEEDS = {"seed", "manual_seed", "manual_seed_all", "set_seed", "seed_everything"}


@dataclass(frozen=True)
class SplitBatch:
    """The first forward in which the ranks of a group had different inputs."""

    group: ev.Group
    forward: ev.AssumedEqual | ev.InputChecksum
    """The forward on the group's first rank."""
    sides: list[list[int]]
    sum: Op | None = None
    """The program's own all_reduce, if it is only a guess from this op that the group shares a batch."""


def split_batches(job: Analysis) -> list[SplitBatch]:
    """Return one for each group that has the fault, lowest ranks first."""
    first: dict[tuple[int, ...], SplitBatch] = {}
    for each in (*_under_dtensor(job), *_guess_by_hand(job)):
        first.setdefault(each.group.members, each)
    return [first[members] for members in sorted(first)]


def unequal_activations(job: Analysis) -> Iterator[tuple[ev.Group, Mapping[int, ev.AssumedEqual]]]:
    """Yield the forwards in which a tensor that DTensor took for replicated differed between a group's ranks."""
    for (_, _, id), events in sorted(job.recording.checks.assumed_equal.items()):
        if len({it.checksum for it in events.values()}) > 1 and (group := job.topology.group(min(events), id)):
            yield group, events


def _under_dtensor(job: Analysis) -> Iterator[SplitBatch]:
    # Inputs may differ on purpose, as the parts of a sequence do. They are then gathered before they count as equal.
    for group, events in unequal_activations(job):
        if len(sides := group_ranks(events, lambda it: it.inputs)) > 1:
            yield SplitBatch(group, sides[0][1], [ranks for ranks, _ in sides])


def _guess_by_hand(job: Analysis) -> Iterator[SplitBatch]:
    for inputs in job.recording.checks.inputs.values():
        covered: set[int] = set()
        for rank, ours in sorted(inputs.items()):
            first = ours[min(ours)]
            is_whole = first.origin == "batch" and rank not in covered
            if not (is_whole and (op := job.topology.guess_partial_sum(rank, first))):
                continue
            covered.update(op.group.members)
            for nth in sorted(ours):
                forward = {it: inputs[it][nth] for it in op.group.members if nth in inputs.get(it, {})}
                if len(sides := group_ranks(forward, lambda it: it.checksum)) > 1:
                    yield SplitBatch(op.group, ours[nth], [ranks for ranks, _ in sides], op)
                    break


def seeds(job: Analysis, stack: ev.Stack, *, by_rank: bool) -> list[ev.Frame]:
    """Return the lines that set a seed which depends on a rank, or those that set one which does not."""
    source = job.source
    lines = source.search(stack, lambda it: it.calls & _SEEDS)
    return [it for it in lines if by_rank == any(source.reads_rank(it, node) for node in source.statement(it).nodes)]
