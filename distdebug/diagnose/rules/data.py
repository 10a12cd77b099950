"""Replicas train on the same data, ranks that share a model on different data, or every epoch has the same order."""

import ast
from collections.abc import Iterator

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.batches import seeds, split_batches
from distdebug.diagnose.describe import at, group_name, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.source import Statement
from distdebug.recording import events as ev
from distdebug.recording.checks import Epoch
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks, listing, minority, ordinal, who

_FEWEST_BATCHES = 3
"""A program that feeds one or two tensors again and again is a test or a benchmark."""

_MOST_STEPS = 5_000
_MOST_GROUPS = 4


@rule(
    "different-batches",
    "silent",
    Stage.DATA,
    "The ranks of a tensor-parallel group, which compute one result together, got different batches.",
    order=40,
)
def different_batches(job: Analysis) -> Explanation | None:
    if not (found := split_batches(job)):
        return None
    split, forward = found[0], found[0].forward
    first = job.ranks[split.sides[0][0]]
    stack = first.sites[forward.site]
    if isinstance(forward, ev.AssumedEqual):
        why = f"`{forward.module}` is split over these ranks, and DTensor takes its input to be the same on all."
    else:
        why = (
            f"The all_reduce{at(split.sum.stack if split.sum else ())} adds up these ranks' results for each sample. "
            "From that alone, it is a guess that this is tensor parallelism."
        )
    why += f" The inputs differed in the {ordinal(forward.nth)} forward, so results of different samples are mixed."
    if others := [group_name(each.group) for each in found[1:]]:
        why += f" The same happened in {listing(others, _MOST_GROUPS)}."
    place = _data_rank(job, first.number)
    if loop := _loop(first, forward.t):
        hint = (
            f"split the data by the data-parallel rank, as in `DistributedSampler(dataset, {place[1]}, {place[0]})`."
            if place
            else "give every rank of this group the same DataLoader, with no DistributedSampler."
        )
        hint += " Shuffling and random augmentation need one seed in the group too."
        lines = [*_sampler_line(job, stack, loop), loop]
    else:
        hint = f"seed the data with `seed + {place[0]}`" if place else "seed the data with one number in this group"
        hint += ", not with the global rank. Or broadcast each batch within the group."
        lines = seeds(job, stack, by_rank=True)[-1:]
    return quoting(
        sorted(rank for each in found for rank in minority(each.sides)),
        f"`{forward.model}` got different batches within {group_name(split.group)}, whose ranks have to share one.",
        why,
        hint,
        [*lines, innermost(stack), innermost(split.sum.stack if split.sum else ())],
    )


def _data_rank(job: Analysis, rank: int) -> tuple[str, str] | None:
    """Return code for the rank's number among the data-parallel ranks, and for their count. None if it has none."""
    topology = job.topology
    groups, peers = topology.data_dimensions(rank), topology.guess_sample_peers(rank)
    for mesh in topology.meshes(rank)[:1] if not groups else ():
        free = filter(None, (topology.group(rank, id) for id in mesh.groups))
        groups = [it for it in free if len(it.members) > 1 and len(peers.intersection(it.members)) == 1]
    if not groups:
        return None
    if not all(group.dimension for group in groups):
        return "dist.get_rank(dp_group)", "dist.get_world_size(dp_group)"
    names = ", ".join(f'"{group.dimension}"' for group in groups)
    mesh_code = f"mesh[{names}]" + "._flatten()" * (len(groups) > 1)
    if not any(mesh.named for mesh in topology.meshes(rank)):
        dim = groups[0].dimension.removeprefix("dim_")
        return f"mesh.get_local_rank({dim})", f"mesh.size({dim})"
    return f"{mesh_code}.get_local_rank()", f"{mesh_code}.size()"


def _loop(rank: Rank, t: float) -> ev.Frame | None:
    """Return the line that took the latest batch before a time from a DataLoader."""
    batch = _latest_batch(rank, t)
    return innermost(rank.sites[batch.site]) if batch else None


def _latest_batch(rank: Rank, t: float) -> ev.Step | None:
    return next((it for it in reversed(rank.run.steps[:_MOST_STEPS]) if it.kind == "batch" and it.t <= t), None)


@rule("same-data", "silent", Stage.DATA, "Ranks that average their gradients train on the same batches.")
def same_data(job: Analysis) -> Explanation | None:
    for model, inputs in job.recording.checks.inputs.items():
        if not (found := list(_alike_replicas(job, model, inputs))):
            continue
        first, ranks = job.ranks[found[0][0]], sorted({rank for alike in found for rank in alike})
        ours, whole = inputs[first.number], len(job.topology.guess_sample_peers(first.number)) == 1
        dimensions = [it for it in job.topology.data_dimensions(first.number) if set(found[0]) & set(it.members[1:])]
        names = " and ".join(group.dimension for group in dimensions if group.dimension)
        summary = f"{who(ranks)} train `{model}` on the same batches."
        if names and not whole:
            summary = f"the replicas along {names} train `{model}` on the same batches: {_sets(found)}."
        elif len(found) > 1:
            summary = f"replicas train `{model}` on the same batches: {_sets(found)}."
        return quoting(
            ranks,
            summary,
            f"Its inputs were identical on these ranks in all {len(ours)} forwards that were checked, from the "
            f"first on, so {len(found[0])} ranks learn no more than one.",
            *_remedy(job, first, ours[min(ours)], None if whole else _data_rank(job, first.number)),
        )
    return None


def _sets(found: list[list[int]]) -> str:
    more = f"; and {len(found) - _MOST_GROUPS} more such sets" if len(found) > _MOST_GROUPS else ""
    return "; ".join(map(who, found[:_MOST_GROUPS])) + more


def _alike_replicas(job: Analysis, model: str, inputs: dict[int, dict[int, ev.InputChecksum]]) -> Iterator[list[int]]:
    """Yield each set of ranks that average a model's gradients, are not meant to share batches, and yet do."""
    for ranks, _ in group_ranks(inputs, lambda forwards: forwards[min(forwards)].checksum):
        while len(ranks) > 1:
            first = ranks[0]
            alike = {rank for rank in ranks if _are_alike(inputs[first], inputs[rank])}
            alike &= _replicas(job, job.ranks[first], model) if len(alike) > 1 else set()
            if len(alike) > 1 and not alike <= job.topology.guess_sample_peers(first):
                yield sorted(alike)
            ranks = [rank for rank in ranks[1:] if rank not in alike]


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


def _remedy(
    job: Analysis, first: Rank, inputs: ev.InputChecksum, place: tuple[str, str] | None
) -> tuple[str, list[ev.Frame | None]]:
    """Say how to split the data. `place` is from `_data_rank`, if the global rank is not the one to split it by."""
    checks, source, stack = job.recording.checks, job.source, first.sites[inputs.site]
    batch, loop, forward = _latest_batch(first, inputs.t), _loop(first, inputs.t), innermost(stack)
    seed = (seeds(job, stack, by_rank=False) or seeds(job, stack, by_rank=True))[-1:]
    sampler = f"DistributedSampler(dataset, {place[1]}, {place[0]})" if place else "DistributedSampler(dataset)"
    not_global = " Do not use the global rank: the ranks that split one model have to share their batches."
    if batch is None or loop is None:
        hint = "give each rank its own data, with a DistributedSampler or by adding the rank to the seed."
        return f"seed the data with `seed + {place[0]}`.{not_global}" if place else hint, [forward, *seed]
    if checks.has_same_inputs(inputs.model) and not all(map(checks.has_same_inputs, checks.inputs)):
        rank = f"`{place[0]}`" if place else "the rank"
        hint = f"other models do get different data. If this input is random noise, add {rank} to its seed."
        return hint, [forward, *seed]
    if any(each.order.loader == batch.name for each in checks.epochs.get(first.number, ())):
        hint = (
            "check the DistributedSampler's `rank` and `num_replicas`. They are the rank's number among all the "
            "ranks that average gradients, and how many those are: not the local rank, nor the tensor-parallel one."
        )
        return hint + f" Here that is `{sampler}`." * bool(place), [*_sampler_line(job, stack, loop), loop, forward]
    iterated = (node.iter for node in source.enclosing(loop) if isinstance(node, ast.For) and node.lineno == loop.line)
    names = (node.id for value in iterated for node in ast.walk(value) if isinstance(node, ast.Name))
    loaders = [line for name in names for line in source.last_assignment(loop, name)]
    hint = f"give the DataLoader sampler={sampler}, or split an IterableDataset by {'that ' * bool(place)}rank."
    return hint + not_global * bool(place), [*loaders[:1], loop, forward]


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
