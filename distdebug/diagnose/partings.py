"""Places where paired ops agree in every argument, yet the ranks came to them from different lines."""

from collections.abc import Iterator

from distdebug.diagnose.analysis import Analysis
from distdebug.recording import signatures
from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.recording.ops import Op, Slot


def lines(op: Op) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for frame in op.stack if frame.user)


def is_collective(slot: Slot) -> bool:
    """Issued by every member, and not by join() on behalf of a rank that has finished."""
    op = next(iter(slot.values()))
    if op.call.op in (*signatures.TRANSFERS, *signatures.CREATIONS) or len(slot) < len(op.group.members):
        return False
    return not any(each.call.purpose.startswith("join") for each in (slot.values() if slot.call_key is None else [op]))


def partings(job: Analysis) -> Iterator[Slot]:
    """Where some ranks are at a line that all ranks share at other times, and the rest are not."""
    unlike = {id(slot): _places(slot) for slot in job.differing_slots if is_collective(slot)}
    if all(len(places) == 1 for places in unlike.values()):
        return iter(())
    together = (slot for slot in job.slots() if len(unlike.get(id(slot), [0])) == 1 and is_collective(slot))
    shared = {lines(next(iter(slot.values()))) for slot in together}
    return (slot for slot in job.differing_slots if len(at := unlike.get(id(slot), set())) > 1 and at & shared)


def _places(slot: dict[int, Op]) -> set[tuple[tuple[str, int], ...]]:
    return set(map(lines, {op.call_key: op for op in slot.values()}.values()))


def fork(one: Stack, other: Stack) -> tuple[Stack, Frame | None]:
    """`one`'s user frames from where the stacks differ, and `other`'s frame at that depth."""
    ours, theirs = user_frames(one), user_frames(other)
    same = (a.file == b.file and a.line == b.line for a, b in zip(ours, theirs, strict=False))
    depth = [*same, False].index(False)
    return ours[depth:], theirs[depth] if depth < len(theirs) else None
