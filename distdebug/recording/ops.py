"""Ops, and how they pair up across the ranks."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from distdebug.recording import events as ev


@dataclass(slots=True, eq=False)
class Op:
    """One rank's part in a collective, a transfer or the creation of a group."""

    rank: int
    call: ev.Call
    group: ev.Group
    stack: ev.Stack
    channel: Channel
    seq: int
    start: float
    likeness: int
    """Equal for ops with the same arguments and the same stack, which lets rules pass over them quickly."""
    key: str = ""
    handling: ev.Error | None = None
    end: float | None = None
    held: bool = False
    waited_since: float | None = None
    given_up: float | None = None
    """When an interrupt ended the wait for it."""

    @property
    def slot(self) -> Slot:
        """This op and those that it pairs with, by rank."""
        return self.channel.slots[self.seq]


class Slot(dict[int, Op]):
    """Ops that pair up, by rank. What the rules ask of every slot is kept here, so that they need not visit each op."""

    __slots__ = ("likeness", "start")
    likeness: int | None
    """None once two of them differ in an argument or in their stack."""
    start: float


@dataclass(eq=False)
class Channel:
    """Ops that pair up in order: a group's collectives, or the transfers from one rank to another."""

    slots: dict[int, Slot] = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)
    any_source: bool = False
    """A recv from any source took part, so the order of pairing is not known."""

    def add(self, op: Op) -> None:
        slot = self.slots.get(op.seq)
        if slot is None:
            slot = self.slots[op.seq] = Slot()
            slot.likeness, slot.start = op.likeness, op.start
        elif op.likeness != slot.likeness:
            slot.likeness = None
        if op.start < slot.start:
            slot.start = op.start
        slot[op.rank] = op
        self.counts[op.rank] += 1
