"""What a rank's own collectives say about how its job is parallelised."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from distdebug.recording import events as ev
from distdebug.recording.contracts import CREATIONS
from distdebug.recording.model import Op, Rank

_MOST_OPS = 5_000
"""A job shows its kind early, and these questions are asked again and again while it runs."""
_METRICS = 16


def own_exchanges(rank: Rank) -> Iterator[tuple[Op, ev.Step]]:
    """Ops that carry more than a few metrics and are not DDP's or FSDP's, each with the step that it follows."""
    steps = rank.now.steps
    for op in islice(rank.now.ops, _MOST_OPS):
        call = op.call
        if call.purpose in ("", "DTensor", "pipeline stage") and call.op not in CREATIONS and "float" in call.dtype:
            index = bisect_right(steps, op.start, key=lambda step: step.t)
            if index and (max(call.sizes, default=0) > _METRICS or call.op != "all_reduce"):
                yield op, steps[index - 1]


def splits_its_model(rank: Rank) -> bool:
    """Activations pass between ranks, as under tensor, sequence, expert or pipeline parallelism."""
    return any(step.kind == "forward" and step.grad for _, step in own_exchanges(rank))


def shares_weights(rank: Rank, sizes: list[int], since: float) -> bool:
    """It exchanges tensors the size of its parameters between steps, as local SGD does."""
    exchanges = (op for op, step in own_exchanges(rank) if op.start > since and step.kind != "backward")
    return any(op.call.sizes[:1] in ((max(sizes),), (sum(sizes),)) for op in exchanges)


def data_parallel_groups(rank: Rank) -> set[tuple[int, ...]]:
    purposes = ("DDP gradients", "FSDP reduce", "FSDP all-reduce")
    return {op.group.members for op in islice(rank.now.ops, _MOST_OPS) if op.call.purpose.startswith(purposes)}
