"""The ranks train on the same data, or every epoch has the same order."""

import ast

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.source import Statement
from distdebug.recording import events as ev
from distdebug.recording.checks import Epoch
from distdebug.recording.ranks import Rank
from distdebug.text.words import who

_FEWEST_BATCHES = 3
"""A program that feeds one or two tensors again and again is a test or a benchmark."""

_MOST_STEPS = 5_000
_SEEDS = {"seed", "manual_seed", "manual_seed_all", "set_seed", "seed_everything"}


@rule("same-data", "silent", Stage.DATA, "Ranks that average their gradients train on the same batches.")
def same_data(job: Analysis) -> Explanation | None:
    for model, inputs in job.recording.checks.inputs.items():
        first = job.ranks[min(inputs)]
        ours = inputs[first.number]
        alike = {rank for rank, theirs in inputs.items() if _are_alike(ours, theirs)}
        if len(alike) < 2:
            continue
        alike &= _replicas(job, first, model)
        if not alike <= job.topology.guess_sample_peers(first.number):
            return quoting(
                sorted(alike),
                f"{who(alike)} train `{model}` on the same batches.",
                f"Its inputs were identical on these ranks in all {len(ours)} forwards that were checked, from the "
                f"first on, so {len(alike)} ranks learn no more than one.",
                *_remedy(job, first, ours[min(ours)]),
            )
    return None


def _are_alike(ours: dict[int, ev.InputChecksum], theirs: dict[int, ev.InputChecksum]) -> bool:
    pairs = [(ours[nth].checksum, theirs[nth].checksum) for nth in ours.keys() & theirs.keys()]
    return all(a == b for a, b in pairs) and len(set(pairs)) >= _FEWEST_BATCHES


def _replicas(job: Analysis, first: Rank, model: str) -> set[int]:
    """Return the ranks with which the first averages the model's gradients."""
    if any(step.name == model and step.wrapper for step in first.run.steps[:_MOST_STEPS]):
        return job.topology.replicas(first.number)
    checks = job.recording.checks
    # Nothing says which of several bare models the gradients belong to.
    return job.topology.replicas_by_hand(first.number) if all(map(checks.has_same_inputs, checks.inputs)) else set()


def _remedy(job: Analysis, first: Rank, inputs: ev.InputChecksum) -> tuple[str, list[ev.Frame | None]]:
    checks, source, stack = job.recording.checks, job.source, first.sites[inputs.site]
    batches = [step for step in first.run.steps[:_MOST_STEPS] if step.kind == "batch" and step.t <= inputs.t]
    loop, forward = innermost(first.sites[batches[-1].site]) if batches else None, innermost(stack)
    seeds = source.search(stack, lambda it: it.calls & _SEEDS)
    seeds = [line for line in seeds if not any(source.reads_rank(line, it) for it in source.statement(line).nodes)][-1:]
    if loop is None:
        hint = "give each rank its own data, with a DistributedSampler or by adding the rank to the seed."
        return hint, [forward, *seeds]
    if checks.has_same_inputs(inputs.model) and not all(map(checks.has_same_inputs, checks.inputs)):
        hint = "other models do get different data. If this input is random noise, add the rank to its seed."
        return hint, [forward, *seeds]
    if any(each.order.loader == batches[-1].name for each in checks.epochs.get(first.number, ())):
        hint = (
            "check the DistributedSampler's `rank` and `num_replicas`. They are the rank's number among all the "
            "ranks that average gradients, and how many those are: not the local rank, nor the tensor-parallel one."
        )
        return hint, [*_sampler_line(job, stack, loop), loop, forward]
    iterated = (node.iter for node in source.enclosing(loop) if isinstance(node, ast.For) and node.lineno == loop.line)
    names = (node.id for value in iterated for node in ast.walk(value) if isinstance(node, ast.Name))
    loaders = [line for name in names for line in source.last_assignment(loop, name)]
    hint = "give the DataLoader sampler=DistributedSampler(dataset), or split an IterableDataset by rank."
    return hint, [*loaders[:1], loop, forward]


def _sampler_line(job: Analysis, stack: ev.Stack, loop: ev.Frame | None) -> list[ev.Frame]:
    """Return the line that makes a shuffling DistributedSampler, the nearest above the loop if there are several."""

    def shuffles(statement: Statement) -> bool:
        return "DistributedSampler" in statement.calls and getattr(statement.passes("shuffle"), "value", True)

    lines = job.source.search(stack, shuffles)
    above = [line for line in lines if loop and line.file == loop.file and line.line <= loop.line]
    return (above[-1:] or lines)[:1]


def _repeated(epochs: list[Epoch]) -> Epoch | None:
    latest: dict[int, Epoch] = {}
    for epoch in (epoch for epoch in epochs if epoch.backwards > 1):
        before, latest[epoch.order.sampler] = latest.get(epoch.order.sampler), epoch
        same = before and (before.order.seed, before.order.epoch) == (epoch.order.seed, epoch.order.epoch)
        if before and same and before.exhausted and not epoch.new_optimizer:
            return epoch
    return None


@rule("same-order", "silent", Stage.DATA, "`set_epoch` was not called, so a DistributedSampler repeats its order.")
def same_order(job: Analysis) -> Explanation | None:
    repeats = {rank: it for rank, epochs in job.recording.checks.epochs.items() if (it := _repeated(epochs))}
    if not repeats:
        return None
    repeat = repeats[min(repeats)]
    loop = innermost(repeat.stack)
    return quoting(
        sorted(repeats),
        f"the loop{at(repeat.stack)} gets its batches in the same order in each epoch.",
        f"A DistributedSampler shuffles by its epoch number, which was {repeat.order.epoch} in two training "
        "epochs in a row. Each rank also keeps the same part of the data.",
        "call sampler.set_epoch(epoch) before that loop, in every epoch.",
        [loop, *_sampler_line(job, repeat.stack, loop)],
    )
