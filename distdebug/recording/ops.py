"""Ops, and how they pair up across the ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from distdebug.recording import events as ev
from distdebug.recording.signatures import bits, may_underfill, signature


class Op(Struct, eq=False):
    """One rank's part in a collective, a transfer or the creation of a group. A Struct, since millions are made."""

    rank: int
    call: ev.Call
    group: ev.Group
    stack: ev.Stack
    channel: Channel
    seq: int
    start: float
    call_key: int
    """Equal for ops with the same arguments and the same stack, which lets rules pass over them quickly."""
    key: str = ""
    handling: ev.Error | None = None
    end: float | None = None
    held: bool = False
    waited_since: float | None = None
    reached: float | None = None
    """When the GPU came to the op."""
    given_up: float | None = None
    """When an interrupt ended the wait for the op."""

    @property
    def slot(self) -> Slot:
        """This op and those that it pairs with, by rank."""
        return self.channel.slots[self.seq]


def count_stacks(ops: list[Op]) -> Counter[ev.Stack]:
    """Count ops by their stacks, without hashing a stack for each."""
    stacks, counts = {op.call_key: op.stack for op in ops}, Counter[ev.Stack]()
    for key, n in Counter(op.call_key for op in ops).items():
        counts[stacks[key]] += n
    return counts


class Slot(dict[int, Op]):
    """Ops that pair up, by rank. What the rules ask of every slot is kept here, so that they need not visit each op."""

    __slots__ = ("call_key", "start")
    call_key: int | None
    """The key that all the ops share, or None once two of them differ."""
    start: float

    @property
    def mismatched(self) -> bool:
        """Whether the ops have signatures that conflict."""
        if self.call_key is not None:
            return False
        first = next(iter(self.values()))
        if first.call.op == "init_process_group":
            claimed = [op.call.peer for op in self.values()]
            return len(set(claimed)) < len(claimed)
        if first.channel.any_source:
            return False
        agreed: dict[str, object] = {}
        excused = "op" if self.underfilled else None
        terms = (term for op in self.values() for term in signature(op.call, op.rank, op.group).items())
        return any(agreed.setdefault(name, value) != value for name, value in terms if name != excused)

    @property
    def underfilled(self) -> bool:
        """Whether a send went, or can go, into a larger buffer. Earlier releases held such a transfer back."""
        if len(self) != 2:
            return False
        ends = {op.call.op: op for op in self.values() if may_underfill(op.call, op.group) and not op.held}
        return (
            len(ends) == 2 and not ends["send"].channel.any_source and bits(ends["send"].call) < bits(ends["recv"].call)
        )


@dataclass(eq=False)
class Channel:
    """Ops that pair up in order: a group's collectives, or the transfers from one rank to another."""

    slots: dict[int, Slot] = field(default_factory=dict)
    counts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    any_source: bool = False
    """Whether a recv from any source took part, so the order of pairing is not known."""
    dropped: dict[int, int] = field(default_factory=dict)
    """How many of each rank's `counts` are of ops that its files have dropped."""

    def issued(self, seq: int) -> set[int]:
        """Return the ranks that have issued the op with this number, whether or not their record of it is kept."""
        return {*self.slots[seq], *(rank for rank in self.dropped if self.counts[rank] >= seq)}

    def add(self, op: Op) -> None:
        slot = self.slots.get(op.seq)
        if slot is None:
            slot = self.slots[op.seq] = Slot()
            slot.call_key, slot.start = op.call_key, op.start
        elif op.call_key != slot.call_key:
            slot.call_key = None
        if op.start < slot.start:
            slot.start = op.start
        slot[op.rank] = op
        self.counts[op.rank] += 1
