"""What a rank's own collectives say about how its job is parallelised."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import CREATIONS

_MOST_OPS = 5_000
"""A job shows its kind early, and these questions are asked again and again while it runs."""
_METRICS = {"all_reduce": 16, "all_gather": 4, "gather": 4, "reduce": 4, "broadcast": 4}
"""Up to so many elements, these ops carry a loss, a count or a flag."""


def own_exchanges(rank: Rank) -> Iterator[tuple[Op, ev.Step]]:
    """Ops that carry more than a few metrics and are not DDP's or FSDP's, each with the step that it follows."""
    steps = rank.run.steps
    for op in islice(rank.run.ops, _MOST_OPS):
        call = op.call
        if call.purpose in ("", "DTensor", "pipeline stage") and call.op not in CREATIONS and "float" in call.dtype:
            index = bisect_right(steps, op.start, key=lambda step: step.t)
            if index and (call.op not in _METRICS or max(call.sizes, default=0) > _METRICS[call.op]):
                yield op, steps[index - 1]


def model_parallel_groups(rank: Rank) -> set[tuple[int, ...]]:
    """Those in which activations pass, as under tensor, sequence, expert or pipeline parallelism."""
    return {op.group.members for op, step in own_exchanges(rank) if step.kind == "forward" and step.grad}


def linked(ranks: Sequence[Rank], first: int, groups: Callable[[Rank], Iterable[Iterable[int]]]) -> set[int]:
    """The ranks that a chain of such groups joins to the first, as the dimensions of a mesh do."""
    found, waiting = {first}, [first]
    while waiting and len(found) < len(ranks):
        new = {member for members in groups(ranks[waiting.pop()]) for member in members} - found
        found |= new
        waiting += (member for member in new if member < len(ranks))
    return found


def shares_weights(rank: Rank, sizes: list[int], since: float) -> bool:
    """It exchanges tensors the size of its parameters between steps, as local SGD does."""
    exchanges = (op for op, step in own_exchanges(rank) if op.start > since and step.kind != "backward")
    return any(op.call.sizes[:1] in ((max(sizes),), (sum(sizes),)) for op in exchanges)


def shares_objects(rank: Rank, sizes: list[int], since: float) -> bool:
    """It exchanges pickles that could hold its parameters, as federated averaging does with state dicts."""
    ops = (op for op in islice(rank.run.ops, _MOST_OPS) if op.start > since and "_object" in op.call.purpose)
    return any(op.call.dtype == "uint8" and max(op.call.sizes, default=0) >= 2 * sum(sizes) for op in ops)


def data_parallel_groups(rank: Rank) -> set[tuple[int, ...]]:
    purposes = ("DDP gradients", "FSDP reduce", "FSDP all-reduce")
    return {op.group.members for op in islice(rank.run.ops, _MOST_OPS) if op.call.purpose.startswith(purposes)}
