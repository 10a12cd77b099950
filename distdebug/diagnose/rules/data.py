"""The ranks train on the same data, or every epoch has the same order."""

import re
from collections.abc import Iterator
from itertools import islice

from distdebug.diagnose import parallelism
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Finding, silent
from distdebug.diagnose.situation import Situation
from distdebug.recording import events as ev
from distdebug.recording.checks import Pass
from distdebug.words import who

_FEWEST_BATCHES = 3
"""Different ones. A program that feeds one tensor again and again is a test or a benchmark."""


def find(situation: Situation) -> Iterator[Finding]:
    yield from islice(_same_data(situation), 1)
    yield from _same_order(situation)


def _same_data(situation: Situation) -> Iterator[Finding]:
    for model, fed in situation.recording.checks.fed.items():
        first = situation.ranks[min(fed)]
        ours = fed[first.number]
        twins = {
            rank
            for rank, theirs in fed.items()
            if all(ours[nth].checksum == event.checksum for nth, event in theirs.items() if nth in ours)
            and len({event.checksum for nth, event in theirs.items() if nth in ours}) >= _FEWEST_BATCHES
        }
        groups = parallelism.data_parallel_groups(first) if len(twins) > 1 else set()
        ranks = sorted({rank for members in groups for rank in members})
        if len(ranks) < 2 or not twins.issuperset(ranks) or parallelism.splits_its_model(first):
            continue
        earliest = ours[min(ours)]
        batches = [step for step in first.now.steps[:5_000] if step.kind == "batch" and step.t <= earliest.t]
        loop = innermost(first.sites[batches[-1].site]) if batches else None
        forward = first.sites[earliest.site]
        yield silent(
            "same-data",
            ranks,
            f"{who(ranks)} train `{model}` on the same batches.",
            f"Its inputs were identical on all of them from the first batch on, in all {len(ours)} that were checked, "
            f"so {len(ranks)} ranks learn no more than one.",
            "give the DataLoader sampler=DistributedSampler(dataset), or split an IterableDataset by rank."
            if loop
            else "give each rank its own data, with a DistributedSampler or by adding the rank to the seed.",
            [*_loader_of(situation, loop), loop, innermost(forward), *_seeds(situation, forward, loop)],
        )


def _loader_of(situation: Situation, loop: ev.Frame | None) -> list[ev.Frame]:
    names = re.findall(r"\w+", loop.code.partition(" in ")[2]) if loop else []
    return [line for name in names for line in situation.assignment_before(loop, name)][:1]


def _seeds(situation: Situation, stack: ev.Stack, loop: ev.Frame | None) -> list[ev.Frame]:
    return [] if loop else situation.lines_matching(stack, r"seed\((?!.*rank)")[-1:]


def _repeated(passes: list[Pass]) -> Pass | None:
    latest: dict[int, Pass] = {}
    for each in (each for each in passes if each.backwards > 1):
        before, latest[each.order.sampler] = latest.get(each.order.sampler), each
        same = before and (before.order.seed, before.order.epoch) == (each.order.seed, each.order.epoch)
        if before and same and before.exhausted and not each.new_optimizer:
            return each
    return None


def _same_order(situation: Situation) -> Iterator[Finding]:
    repeats = {rank: it for rank, passes in situation.recording.checks.passes.items() if (it := _repeated(passes))}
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
            [loop, *situation.lines_matching(repeat.stack, r"DistributedSampler\(")[:1]],
        )
