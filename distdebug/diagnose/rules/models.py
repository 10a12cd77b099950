"""The ranks gave DDP different models."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.recording import events as ev
from distdebug.text.words import columns, count, group_ranks, paragraphs, who

_MOST_DIFFERENCES = 5


def find(job: Analysis) -> Iterator[Finding]:
    # Names may differ harmlessly, so this only explains a job that has stopped in DDP's constructor.
    stopped = [rank for rank in job.ranks if rank.number in job.doomed or rank.error]
    in_setup = [rank for rank in stopped if rank.run.ops and rank.run.ops[-1].call.purpose == "DDP setup"]
    if not in_setup or not in_setup[0].run.models:
        return
    group = in_setup[0].run.models[-1].group
    built = {rank.number: [m for m in rank.run.models if m.group == group] for rank in job.ranks}
    index = len(built[in_setup[0].number]) - 1
    models = {rank: each[index] for rank, each in built.items() if index < len(each)}
    sides = sorted(group_ranks(models, lambda model: tuple(model.tensors.values())), key=lambda side: len(side[0]))
    if len(sides) < 2:
        return
    (odd_ranks, odd), (usual_ranks, usual) = sides[0], sides[-1]
    tie = len(sides[-2][0]) == len(usual_ranks)
    stacks = [(ranks, job.ranks[ranks[0]].sites[model.site]) for ranks, model in sides]
    rows = [
        describe.row(ranks, stack, count(len(model.tensors), "tensor"))
        for (ranks, stack), (_, model) in zip(stacks, sides, strict=True)
    ]
    yield Finding(
        "desync",
        "different-models",
        "error",
        sorted(rank for ranks, _ in (sides if tie else sides[:-1]) for rank in ranks),
        f"{who(odd_ranks)} gave DDP a different model from {who(usual_ranks)}.",
        paragraphs(describe.table(rows), columns([["", who(odd_ranks), who(usual_ranks)], *_differences(odd, usual)])),
        "build the model from values that every rank shares, not from its own shard of the data or a set's order.",
        locate(stacks),
    )


def _differences(odd: ev.Model, usual: ev.Model) -> list[list[str]]:
    names = [name for name in usual.tensors | odd.tensors if odd.tensors.get(name) != usual.tensors.get(name)]
    if not names:
        pairs = zip(odd.tensors, usual.tensors, strict=True)
        return [["in this order:", ours, theirs] for ours, theirs in pairs if ours != theirs][:_MOST_DIFFERENCES]
    absent = "absent or frozen"
    return [
        [name, odd.tensors.get(name, absent), usual.tensors.get(name, absent)] for name in names[:_MOST_DIFFERENCES]
    ]
