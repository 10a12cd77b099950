"""The times during which a rank was blocked in an op."""

from collections.abc import Iterable, Iterator, Sequence

from distdebug.recording.events import Issuer
from distdebug.recording.ops import Op


def waits(ops: Sequence[Op], indices: range, now: float) -> Iterator[tuple[float, float, Op]]:
    """Yield the start, the end and the op of each of one rank's waits."""
    for index in indices:
        op = ops[index]
        if op.waited_since is not None:
            yield op.waited_since, op.end or op.given_up or now, op
        elif op.end is not None and op.call.issuer is Issuer.DDP:
            # DDP waits in C++ and only after its last bucket, so its wait is taken to last until the last rank came.
            after = ops[index + 1] if index + 1 < len(ops) else None
            if not (after and after.start < op.end and after.call.role is op.call.role):
                yield op.start, min(op.end, max(theirs.start for theirs in op.slot.values())), op


def merged(ops: Sequence[Op], indices: range, now: float) -> list[tuple[float, float]]:
    """Return the waits in order and without overlaps, since a rank may wait for several ops at once."""
    return union(wait[:2] for wait in waits(ops, indices, now))


def union(stretches: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    joined: list[tuple[float, float]] = []
    for start, end in sorted(stretches):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif end > start:
            joined.append((start, end))
    return joined
