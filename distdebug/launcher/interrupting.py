"""The launcher's side of an interrupt: free every rank, then agree on which groups to rebuild."""

from collections.abc import Callable, Iterable
from typing import Any

from distdebug.launcher.stacks import StackTaker
from distdebug.launcher.workers import WorkerGroup, gather
from distdebug.rank import protocol as p
from distdebug.recording import events as ev
from distdebug.recording.model import Recording
from distdebug.text.words import group_ranks, who
from distdebug.views.session import Session

_UNWIND_SECONDS = 1.5
_ABORT_SECONDS = 10
"""How much longer ranks get that first have to abort NCCL's communicators."""
_REBUILD_SECONDS = 30
_MOST_RETRIES = 8
"""For a rank that is cleaning up. A DataLoader waits 5 s for each worker that does not end."""


def record(session: Session, taker: StackTaker, *, thorough: bool = False) -> None:
    """Record an interrupt, with where it finds the ranks. It takes `thorough` to see a rank that holds the GIL."""
    with session.read() as recording:
        running = [rank.number for rank in recording.ranks if rank.started and not recording.has_ended(rank)]
    stacks = taker.quick_stacks(running)
    stacks |= {rank: taker.main_stack(rank) for rank in running if thorough and rank not in stacks}
    with session.changed:
        session.append(ev.Interrupted(session.verdict.status in ("running", "paused"), stacks))


def recover(session: Session, workers: WorkerGroup, epoch: int, stack_taker: Callable[[], StackTaker]) -> bool:
    """Free the ranks and rebuild their process groups, and record how that went. Returns whether it worked."""

    def give_up_on(ranks: Iterable[int]) -> None:
        for rank in ranks:
            session.append(ev.InterruptFailed(rank, stack_taker().main_stack(rank), workers.ranks[rank].is_suspended))

    record(session, stack_taker())
    with session.changed:
        on_nccl = any(group.timeout for rank in session.recording.ranks for group in rank.groups.values())
        messages = _open_receives(session.recording)
    everyone = range(session.nproc)
    alive = [rank for rank in everyone if workers.ranks[rank].poll() is None]
    if messages:
        workers.ask(p.Signal(), alive, 0.3)  # so that no code goes on with the empty message
        gather({i: workers.ranks[sender].ask(message) for i, (sender, message) in enumerate(messages)}, 0.3)
    replies = _unwind(workers, alive, _UNWIND_SECONDS + 0.3 + _ABORT_SECONDS * on_nccl)
    free = {rank: reply for rank, reply in replies.items() if isinstance(reply, p.Holdings)}
    if len(free) < len(everyone):
        give_up_on([rank for rank in alive if rank not in free and workers.ranks[rank].poll(0.05) is None])
        return False
    groups = {id: members for holdings in free.values() for id, members in holdings.groups.items()}
    keep = frozenset(id for id, members in groups.items() if all(id in free[m].groups for m in members))
    created = max(holdings.created for holdings in free.values())
    generation = max(holdings.generation for holdings in free.values())
    replies = workers.ask(p.Rebuild(epoch, keep, created, generation), everyone, _REBUILD_SECONDS)
    results = {rank: replies.get(rank, p.Refusal("it took too long")) for rank in everyone}
    refusals = {rank: result.reason for rank, result in results.items() if isinstance(result, p.Refusal)}
    give_up_on(refusals)
    notes = [f"The groups of {who(ranks)} could not be rebuilt: {why}" for ranks, why in group_ranks(refusals)]
    for note in notes or dict.fromkeys(note for each in results.values() for note in each):
        session.append(ev.Notice(note))
    return not refusals


def _unwind(workers: WorkerGroup, ranks: list[int], seconds: float) -> dict[int, Any]:
    """Stop the ranks' code. On a busy machine a rank can miss the time limit, so those that did get a second try."""
    asked = {rank: workers.ranks[rank].ask(p.Unwind(_UNWIND_SECONDS)) for rank in ranks}
    replies = gather(asked, seconds)
    for retry in range(_MOST_RETRIES):
        late = [rank for rank, it in replies.items() if isinstance(it, p.CleaningUp) or (it is None and not retry)]
        if retry and not late:
            break
        asked |= {rank: workers.ranks[rank].ask(p.Unwind(_UNWIND_SECONDS)) for rank in late}
        replies = gather(asked, _UNWIND_SECONDS + 0.3)
    return replies


def _open_receives(recording: Recording) -> list[tuple[int, p.SendNothing]]:
    """For each unfinished recv from any source, return a live peer and the empty message with which it can end it."""
    messages = []
    for rank in recording.ranks:
        for op in rank.unfinished.values():
            peers = [m for m in op.group.members if m != rank.number and not recording.ranks[m].exited]
            if op.call.op == "recv" and op.call.peer is None and peers:
                messages.append((peers[0], p.SendNothing(op.group.id, rank.number, op.call.tag)))
    return messages
