"""Compares the stacks from which ranks issued ops that pair up."""

from collections.abc import Iterator
from itertools import pairwise

from distdebug.diagnose.analysis import Analysis
from distdebug.recording.events import Frame, Issuer, Stack, user_frames
from distdebug.recording.ops import Op, Slot
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import CREATIONS, TRANSFERS

Lines = tuple[tuple[str, int], ...]


def lines(op: Op) -> Lines:
    """Return the user's lines that led to an op."""
    return _lines(op.stack)


def visits(rank: Rank, op: Op) -> int:
    """Count a rank's ops in this run that came from the same lines as `op`."""
    wanted = lines(op)
    return sum(n for stack, n in rank.run.stacks.items() if _lines(stack) == wanted)


def _lines(stack: Stack) -> Lines:
    return tuple((frame.file, frame.line) for frame in stack if frame.user)


def is_collective(slot: Slot) -> bool:
    """Whether every member issued the op itself, and not join() on behalf of a rank that has finished."""
    op = next(iter(slot.values()))
    if op.call.op in (*TRANSFERS, *CREATIONS) or len(slot) < len(op.group.members):
        return False
    return not any(each.call.issuer is Issuer.JOIN for each in (slot.values() if slot.call_key is None else [op]))


def off_shared_line(job: Analysis) -> Iterator[Slot]:
    """Yield the collectives in which some ranks are at a line that all share at other times, and the rest are not."""
    differing = {id(slot): _all_lines(slot) for slot in job.differing_slots if is_collective(slot)}
    if all(len(places) == 1 for places in differing.values()):
        return iter(())
    together = (slot for slot in job.slots() if len(differing.get(id(slot), [0])) == 1 and is_collective(slot))
    shared = {lines(next(iter(slot.values()))) for slot in together}
    return (slot for slot in job.differing_slots if len(at := differing.get(id(slot), set())) > 1 and at & shared)


def _all_lines(slot: Slot) -> set[Lines]:
    return set(map(lines, {op.call_key: op for op in slot.values()}.values()))


def fork(one: Stack, other: Stack) -> tuple[Stack, Frame | None]:
    """Return `one`'s user frames from where the stacks differ, and `other`'s frame at that depth."""
    ours, theirs = user_frames(one), user_frames(other)
    same = (a.file == b.file and a.line == b.line for a, b in zip(ours, theirs, strict=False))
    depth = [*same, False].index(False)
    return ours[depth:], theirs[depth] if depth < len(theirs) else None


def forwards(stack: Stack) -> set[Frame]:
    """Return the frames that are a module's forward, which are the ones that nn.Module called."""
    return {frame for caller, frame in pairwise(stack) if _is_module_call(caller)}


def _is_module_call(frame: Frame) -> bool:
    return frame.file.endswith("torch/nn/modules/module.py") and frame.function in ("_call_impl", "inner")
