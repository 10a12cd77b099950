"""Who waits for whom, and which of those waits can never end."""

import ast
import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import TypeVar

from distdebug.diagnose.errors import lost_peer
from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.recording.model import Recording
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text import syntax

Answer = TypeVar("Answer")
_ONE_SIDED = ("send", "recv", "gather", "scatter", "destroy_process_group")

_POLL_DEPTH = 3
_LONG_WAIT = 3.0
"""A wait of so many seconds, in a job that was then ended from outside, is worth a finding."""


def stopped_in(rank: Rank) -> list[Op]:
    """Return the ops that a rank waits for, or was waiting for when its peer was lost."""
    if lost_peer(rank.error):
        return [op for op in rank.run.ops if op.end is None][-1:] or rank.run.ops[-1:]
    if rank.stopped and rank.stopped.signal == "SIGABRT":  # by its backend, perhaps before the wait was noticed
        return rank.waits_for or list(rank.unfinished.values())[:1]
    return rank.waits_for


def missing(op: Op, recording: Recording) -> set[int]:
    """Return the recorded ranks that have yet to issue their part. A recv from any source needs only one of them."""
    ranks, everyone = recording.ranks, not recording.manifest.observed
    if op.call.op == "recv" and op.call.peer is None and recording.unrecorded:
        return set()
    return {n for n in _missing(op, recording) if everyone or (0 <= n < len(ranks) and ranks[n].started)}


def by_slot(ops: Iterable[Op], answer: Callable[[Op], Answer]) -> dict[Op, Answer]:
    """Call `answer` once for each collective, not for each rank in it, so that the cost is not quadratic in ranks."""
    answers: dict[object, Answer] = {}
    keys = {op: op if op.call.op in _ONE_SIDED else id(op.slot) for op in ops}
    return {op: answers[key] if key in answers else answers.setdefault(key, answer(op)) for op, key in keys.items()}


def _missing(op: Op, recording: Recording) -> set[int]:
    call, members = op.call, set(op.group.members)
    if call.op == "recv" and call.peer is None:
        return set() if _has_sender(op, recording) else members - {op.rank}
    if call.op == "destroy_process_group":  # it waits at most for the members that still use the group
        others = (each for rank in members for each in recording.ranks[rank].waits_for if each.group.id == op.group.id)
        return {each.rank for each in others if each.call.op != call.op and op.rank in _missing(each, recording)}
    queued = {rank for rank in op.slot if _is_queued(recording.ranks[rank], op)}
    if call.op in signatures.TRANSFERS:
        peer = call.peer
        if peer is None or peer not in members or op.channel.counts[peer] >= op.seq:
            held = {rank for rank, part in op.slot.items() if _is_in_unconnected_batch(recording.ranks[rank], part)}
            return (queued | held) - {op.rank}
        return set() if call.op == "send" and _takes_any(recording, peer, call) else {peer}
    if call.op in ("gather", "scatter") and call.root != op.rank:
        members &= {call.root}
    return members - (op.channel.issued(op.seq) - queued)


def _is_queued(rank: Rank, op: Op) -> bool:
    """Whether a rank has issued its part of an op, but behind another that its GPU is stuck in."""
    wait = rank.run.wait
    return wait is not None and wait.queued.get(op.channel, math.inf) <= op.seq and bool(rank.waits_for)


def _is_in_unconnected_batch(rank: Rank, op: Op) -> bool:
    """NCCL launches no part of a batch until it has connected to each new peer, which that peer has to join in."""
    batch = rank.waits_for if op.call.device.startswith("cuda") and "nccl" in op.group.backend else []
    return op in batch and any(it.call.op in signatures.TRANSFERS and it.seq == len(it.slot) == 1 for it in batch)


def _has_sender(op: Op, recording: Recording) -> bool:
    names = {source: signatures.transfer_channel(op.call, source, op.rank) for source in op.group.members}
    channels = ((source, recording.channels.get(name)) for source, name in names.items())
    return any(c is not None and c.counts[source] > c.counts[op.rank] for source, c in channels)


def _takes_any(recording: Recording, rank: int, send: ev.Call) -> bool:
    calls = (op.call for op in recording.ranks[rank].unfinished.values())
    return any((c.op, c.peer, c.group, c.tag) == ("recv", None, send.group, send.tag) for c in calls)


def hung_ranks(recording: Recording, frozen: Set[int] = frozenset(), *, timed_out: bool = False) -> dict[int, Op]:
    """Return the ranks that can be proved to wait for ever, each with the op that it will never leave.

    The proof starts from the ranks that can still act, and adds each rank that those could free. Whoever is left is
    hung. The `frozen` ranks are taken not to act. Once the job has `timed_out`, uncertain waits count too.
    """
    waiting = {rank.number: ops for rank in recording.ranks if (ops := stopped_in(rank))}
    ended = {rank.number for rank in recording.ranks if recording.has_ended(rank) or rank.number in frozen}
    leaving = ended | {rank for rank, ops in waiting.items() if ops[-1].call.op == "destroy_process_group"}
    needs = by_slot((op for ops in waiting.values() for op in ops), lambda op: missing(op, recording))
    broken = {op for op, clash in by_slot(needs, lambda op: op.slot.mismatched).items() if clash or op.held}

    def is_sure(number: int, op: Op) -> bool:
        wait = recording.ranks[number].run.wait
        if wait is None or number in ended or timed_out or op in broken or frozen:
            return True
        # A host that runs ahead of its GPU may yet issue more, but a rank that has ended will not.
        return wait.kind == "blocked" or (wait.kind == "device" and bool(needs[op] & leaving))

    def cannot_complete(op: Op) -> bool:
        if op.call.op == "recv" and op.call.peer is None:
            return bool(needs[op]) and not needs[op] & able
        return op in broken or not needs[op] - {op.rank} <= able

    stuck = {number: [op for op in ops if is_sure(number, op)] for number, ops in waiting.items()}
    able = {rank.number for rank in recording.ranks} - ended - stuck.keys()
    while freed := [number for number, ops in stuck.items() if not any(map(cannot_complete, ops))]:
        for number in freed:
            del stuck[number]
        able.update(set(freed) - ended)
    return {number: next(filter(cannot_complete, ops)) for number, ops in stuck.items()}


@dataclass(frozen=True)
class Stall:
    """Ranks that wait, directly or through others, for ranks that are not in torch.distributed."""

    waiting: list[int]
    awaited: list[int]
    since: float
    silent_since: float
    """Since when the awaited ranks have recorded nothing during this wait."""


def stalls(recording: Recording) -> list[Stall]:
    ranks = recording.ranks
    # A stopped process looks as if it waits, like those that wait for it.
    waited = {rank.number: ops for rank in ranks if (ops := rank.waits_for) and not rank.run.is_suspended}
    awaited_in = by_slot((op for ops in waited.values() for op in ops), lambda op: _awaited_in(op, recording))
    edges = {number: _union([awaited_in[op] for op in ops]) for number, ops in waited.items()}
    causes: dict[frozenset[int], tuple[int, ...]] = {}
    by_cause: dict[tuple[int, ...], list[int]] = {}
    for number, direct in edges.items():
        if direct not in causes:
            reached = reachable(edges, number)
            # With every rank waiting, and no proof, nobody is more awaited than anybody else.
            causes[direct] = tuple(sorted(reached - edges.keys() or reached | {number}))
        by_cause.setdefault(causes[direct], []).append(number)
    found = []
    for awaited, waiting in by_cause.items():
        since = min(wait.since for number in waiting if (wait := ranks[number].run.wait))
        progress = max(ranks[number].run.last_progress for number in awaited)
        found.append(Stall(waiting, list(awaited), since, max(since, progress)))
    return found


@dataclass(frozen=True)
class Standstill:
    """No rank waits for an op, and none has recorded any progress `since`. They may all be computing, though."""

    ranks: list[int]
    """The ranks that have not ended."""
    since: float
    on_store: list[int]
    """Those that wait on a store, and so presumably for the others."""


def standstill(recording: Recording) -> Standstill | None:
    live = [rank for rank in recording.recorded if not recording.has_ended(rank)]
    if not live or any(not it.started or it.waits_for or it.run.paused or it.run.rendezvous for it in live):
        return None
    ends = [event.t for rank in recording.ranks for event in (rank.started, rank.run.outcome, rank.exited) if event]
    stores = {rank.number: wait.since for rank in live if (wait := rank.store_wait)}
    since = max(*ends, *(rank.run.last_progress for rank in recording.ranks), min(stores.values(), default=0.0))
    return Standstill([rank.number for rank in live], since, list(stores))


def is_spinning(recording: Recording, stack: ev.Stack) -> bool:
    """Whether a rank that uses the CPU may only be polling: it is in a `while` of the user's, not deep in a library."""
    for frame in ev.user_frames(stack[-_POLL_DEPTH:])[-1:]:
        around = syntax.enclosing(recording.sources.get(frame.file, ""), frame.line)
        return any(isinstance(loop, ast.While) for loop in [it for it in around if isinstance(it, syntax.LOOPS)][-1:])
    return False


def has_outlived_timeout(recording: Recording) -> bool:
    """Whether `hang_timeout` ran out, but the ranks were only slow and have gone on since."""
    if (timed_out := recording.timed_out) is None or recording.unjoined:
        return False
    ranks = recording.ranks
    began = [rank.run.wait.since for rank in ranks if rank.run.wait and rank.waits_for]
    began += (event.t for rank in ranks for event in (rank.run.rendezvous, rank.store_wait) if event)
    return any(rank.run.last_progress > timed_out.t for rank in ranks) and all(t > timed_out.t for t in began)


def timeout(recording: Recording, hang_timeout: float | None) -> ev.TimedOut | None:
    """Return the timeout that has run out, if any. Under `record` no launcher keeps one, so it is inferred."""
    if recording.manifest.source != "record":
        return None if has_outlived_timeout(recording) else recording.timed_out
    heard = max((rank.last_heard for rank in recording.recorded), default=0.0)
    # If every recorded rank waits, the cause may be among the ranks that were not recorded.
    found = [it for it in stalls(recording) if not (recording.unrecorded and set(it.awaited) <= set(it.waiting))]
    longest = max((heard - stall.silent_since for stall in found), default=0.0)
    if recording.closed and longest >= _LONG_WAIT:
        return ev.TimedOut(int(longest), t=heard)
    if (still := standstill(recording)) and not recording.unrecorded:
        samples = [recording.ranks[rank].run.current_sample for rank in still.ranks]
        if still.on_store or all(it and (it.state != "busy" or is_spinning(recording, it.stack)) for it in samples):
            longest = heard - still.since
    return ev.TimedOut(hang_timeout, t=heard) if hang_timeout is not None and longest >= hang_timeout else None


def _awaited_in(op: Op, recording: Recording) -> frozenset[int]:
    # If all have issued it, the hold-up is whoever has not finished it, such as a stopped process.
    awaited = missing(op, recording) or {peer for peer, theirs in op.slot.items() if theirs.end is None}
    return frozenset(rank for rank in awaited if 0 <= rank < len(recording.ranks))


def _union(sets: list[frozenset[int]]) -> frozenset[int]:
    return sets[0] if len(sets) == 1 else frozenset().union(*sets)


def reachable(edges: Mapping[int, Set[int]], start: int) -> set[int]:
    reached: set[int] = set()
    frontier = set(edges.get(start, ()))
    while frontier:
        reached |= frontier
        # Ranks in one collective share their set.
        following = {id(targets): targets for source in frontier if (targets := edges.get(source))}
        frontier = set[int]().union(*following.values()) - reached
    return reached
