"""The ranks train on the same data, or every epoch has the same order."""

import re
from collections.abc import Iterator
from itertools import islice

from distdebug.diagnose import parallelism
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Finding, silent
from distdebug.recording import events as ev
from distdebug.recording.checks import Pass
from distdebug.recording.ranks import Rank
from distdebug.text.words import who

_FEWEST_BATCHES = 3
"""Different ones. A program that feeds one tensor again and again is a test or a benchmark."""
_MOST_STEPS = 5_000


def find(job: Analysis) -> Iterator[Finding]:
    yield from islice(_same_data(job), 1)
    yield from _same_order(job)


def _same_data(job: Analysis) -> Iterator[Finding]:
    for model, fed in job.recording.checks.fed.items():
        first = job.ranks[min(fed)]
        ours = fed[first.number]
        twins = {
            rank
            for rank, theirs in fed.items()
            if all(ours[nth].checksum == event.checksum for nth, event in theirs.items() if nth in ours)
            and len({event.checksum for nth, event in theirs.items() if nth in ours}) >= _FEWEST_BATCHES
        }
        if len(twins) < 2:
            continue
        twins &= _averaging(job, first, model)
        # The ranks that hold the parts of one model are meant to share a batch.
        if twins <= parallelism.linked(job.ranks, first.number, parallelism.model_parallel_groups):
            continue
        ranks = sorted(twins)
        hint, lines = _remedy(job, first, ours[min(ours)])
        yield silent(
            "same-data",
            ranks,
            f"{who(ranks)} train `{model}` on the same batches.",
            f"Its inputs were identical on these ranks in all {len(ours)} forwards that were checked, from the first "
            f"on, so {len(ranks)} ranks learn no more than one.",
            hint,
            lines,
        )


def _averaging(job: Analysis, first: Rank, model: str) -> set[int]:
    """The ranks with which the first averages the model's gradients."""
    if any(step.name == model and step.wrapper for step in first.run.steps[:_MOST_STEPS]):
        return parallelism.linked(job.ranks, first.number, parallelism.data_parallel_groups)
    checks = job.recording.checks
    # Nothing says which of several bare models the gradients belong to.
    if not all(map(checks.feeds_alike, checks.fed)):
        return set()
    by_hand = {
        (rank, replica.group)
        for trail in checks.optimizers.values()
        for rank, watched in trail.watched.items()
        for replica in watched.replicas
        if replica.sync == "by hand"
    }
    return {rank for rank, group in by_hand if (first.number, group) in by_hand}


def _remedy(job: Analysis, first: Rank, fed: ev.InputChecksum) -> tuple[str, list[ev.Frame | None]]:
    checks, stack = job.recording.checks, first.sites[fed.site]
    batches = [step for step in first.run.steps[:_MOST_STEPS] if step.kind == "batch" and step.t <= fed.t]
    loop, forward = innermost(first.sites[batches[-1].site]) if batches else None, innermost(stack)
    seeds = job.lines_matching(stack, r"seed\((?!.*rank)")[-1:]
    if loop is None:
        return "give each rank its own data, with a DistributedSampler or by adding the rank to the seed.", [
            forward,
            *seeds,
        ]
    if checks.feeds_alike(fed.model) and not all(map(checks.feeds_alike, checks.fed)):
        hint = "other models do get different data. If this input is random noise, add the rank to its seed."
        return hint, [forward, *seeds]
    if any(each.order.loader == batches[-1].name for each in checks.passes.get(first.number, ())):
        hint = (
            "check the DistributedSampler's `rank` and `num_replicas`. They are the rank's number among all the "
            "ranks that average gradients, and how many those are: not the local rank, nor the tensor-parallel one."
        )
        return hint, [*_sampler_of(job, stack, loop), loop, forward]
    hint = "give the DataLoader sampler=DistributedSampler(dataset), or split an IterableDataset by rank."
    return hint, [*_loader_of(job, loop), loop, forward]


def _sampler_of(job: Analysis, stack: ev.Stack, loop: ev.Frame | None) -> list[ev.Frame]:
    """The nearest shuffling one above the loop."""
    lines = job.lines_matching(stack, r"DistributedSampler\((?!.*shuffle=False)")
    above = [line for line in lines if loop and line.file == loop.file and line.line <= loop.line]
    return (above[-1:] or lines)[:1]


def _loader_of(job: Analysis, loop: ev.Frame | None) -> list[ev.Frame]:
    names = re.findall(r"\w+", loop.code.partition(" in ")[2]) if loop else []
    return [line for name in names for line in job.assignment_before(loop, name)][:1]


def _repeated(passes: list[Pass]) -> Pass | None:
    latest: dict[int, Pass] = {}
    for each in (each for each in passes if each.backwards > 1):
        before, latest[each.order.sampler] = latest.get(each.order.sampler), each
        same = before and (before.order.seed, before.order.epoch) == (each.order.seed, each.order.epoch)
        if before and same and before.exhausted and not each.new_optimizer:
            return each
    return None


def _same_order(job: Analysis) -> Iterator[Finding]:
    repeats = {rank: it for rank, passes in job.recording.checks.passes.items() if (it := _repeated(passes))}
    if repeats:
        repeat = repeats[min(repeats)]
        loop = innermost(repeat.stack)
        yield silent(
            "same-order",
            sorted(repeats),
            f"the loop{at(repeat.stack)} gets its batches in the same order in each epoch.",
            f"A DistributedSampler shuffles by its epoch number, which was {repeat.order.epoch} in two training "
            "epochs in a row. Each rank also keeps the same part of the data.",
            "call sampler.set_epoch(epoch) before that loop, in every epoch.",
            [loop, *_sampler_of(job, repeat.stack, loop)],
        )
