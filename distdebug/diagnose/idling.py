"""When a rank stood still in an op."""

from distdebug.recording.model import Op


def waited(op: Op, following: Op | None, now: float) -> tuple[float, float] | None:
    """`following` is the rank's next op. DDP waits in C++, so its wait is taken to last until the last rank came."""
    if op.waited_since is not None:
        return op.waited_since, now if op.end is None else op.end
    if op.end is None or not op.call.purpose.startswith("DDP"):
        return None
    overlapped = following is not None and following.start < op.end and following.call.purpose == op.call.purpose
    return None if overlapped else (op.start, min(op.end, max(theirs.start for theirs in op.slot.values())))
