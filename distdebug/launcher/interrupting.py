"""The launcher's side of an interrupt: free every rank, then agree on which groups to rebuild."""

from dataclasses import dataclass, field

from distdebug.launcher.workers import WorkerGroup, gather
from distdebug.rank import protocol as p
from distdebug.recording.model import Recording
from distdebug.text.words import group_ranks, who

_UNWIND_SECONDS = 1.5
_REBUILD_SECONDS = 30


@dataclass
class Recovery:
    unfreed: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rebuilt: bool = False


def open_receives(recording: Recording) -> list[tuple[int, p.SendNothing]]:
    """For each unfinished recv from any source, return a live peer and the empty message with which it can end it."""
    messages = []
    for rank in recording.ranks:
        for op in rank.unfinished.values():
            peers = [m for m in op.group.members if m != rank.number and not recording.ranks[m].exited]
            if op.call.op == "recv" and op.call.peer is None and peers:
                messages.append((peers[0], p.SendNothing(op.group.id, rank.number, op.call.tag)))
    return messages


def recover(workers: WorkerGroup, epoch: int, messages: list[tuple[int, p.SendNothing]]) -> Recovery:
    everyone = range(len(workers.ranks))
    alive = [rank for rank in everyone if workers.ranks[rank].poll() is None]
    if messages:
        workers.ask(p.Signal(), alive, 0.3)  # so that no code goes on with the empty message
        gather({i: workers.ranks[sender].ask(message) for i, (sender, message) in enumerate(messages)}, 0.3)
    replies = workers.ask(p.Unwind(_UNWIND_SECONDS), alive, _UNWIND_SECONDS + 0.3)
    free = {rank: reply for rank, reply in replies.items() if isinstance(reply, p.Holdings)}
    if len(free) < len(everyone):
        return Recovery([rank for rank in alive if rank not in free and workers.ranks[rank].poll(0.05) is None])
    groups = {id: members for holdings in free.values() for id, members in holdings.groups.items()}
    keep = frozenset(id for id, members in groups.items() if all(id in free[m].groups for m in members))
    created = max(holdings.created for holdings in free.values())
    generation = max(holdings.generation for holdings in free.values())
    replies = workers.ask(p.Rebuild(epoch, keep, created, generation), everyone, _REBUILD_SECONDS)
    results = {rank: replies.get(rank, p.Refusal("it took too long")) for rank in everyone}
    refusals = {rank: result.reason for rank, result in results.items() if isinstance(result, p.Refusal)}
    if refusals:
        notes = [f"The groups of {who(ranks)} could not be rebuilt: {why}" for ranks, why in group_ranks(refusals)]
        return Recovery(list(refusals), notes)
    return Recovery(notes=list(dict.fromkeys(note for notes in results.values() for note in notes)), rebuilt=True)
