"""Ops from the moment that they are checked and issued until they are known to be complete."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distdebug.probes.base import Context
from distdebug.probes.c10d.shared_signatures import SharedSignatures, Term
from distdebug.recording import events as ev


@dataclass(slots=True, eq=False)
class PendingOp:
    id: int
    call: ev.Call
    on_host: bool = True
    is_complete: Callable[[], bool] | None = None
    handles: list[Any] = field(default_factory=list)
    """The op's Work and futures. While they are kept, torch hands the user these same objects."""
    outputs: tuple[int, ...] = ()
    """The addresses of the op's output storages, by which `wait_tensor` finds it."""
    find_source: Callable[[], int] | None = None


class Block(NamedTuple):
    """A thread is inside a call that returns only when these ops are complete."""

    ops: list[PendingOp]
    kind: ev.WaitKind
    since: float


class PendingOps:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._signatures = context.get(SharedSignatures)
        self.ops: dict[int, PendingOp] = {}
        self.blocks: dict[int, Block] = {}
        """The blocked threads, by their ids."""
        self.issuing_threads: set[int] = set()

    def begin(
        self, call: ev.Call, seq: int, terms: list[Term], key: str = "", handling: ev.Error | None = None
    ) -> PendingOp:
        """Record an op that is about to be issued. If a peer has issued a conflicting one, hold the rank."""
        if self._recorder.interrupted.is_set():
            raise KeyboardInterrupt
        op = PendingOp(self._recorder.new_id(), call)
        posted = self._signatures.post(terms, seq)
        self._recorder.write(ev.Issued(op.id, call.id, seq, key, handling))
        self.ops[op.id] = op
        self.issuing_threads.add(threading.get_ident())
        if self._signatures.conflict(posted):
            # Raising at once would lose the user's frames, and inside a backward it would break DDP.
            self.block([op], "held")
            self._recorder.interrupted.wait()
            raise KeyboardInterrupt
        return op

    def block(self, ops: list[PendingOp], kind: ev.WaitKind) -> None:
        self.blocks[threading.get_ident()] = Block(ops, kind, time.time())

    def unblock(self, *, failed: bool) -> float:
        """End this thread's block, and return when it began. Ops that failed stay unfinished in the recording."""
        block = self.blocks.pop(threading.get_ident())
        for op in block.ops if failed else ():
            self.ops.pop(op.id, None)
        return block.since

    def complete(self, op: PendingOp, since: float | None = None) -> None:
        if self.ops.pop(op.id, None):
            self._recorder.write(ev.Completed(op.id, op.find_source() if op.find_source else None, since))

    def poll(self, *, devices: bool = True) -> None:
        """Notice the ops that have completed with nobody waiting in Python, as DDP's do.

        Callbacks would be more exact, but they make gloo's threads take the GIL, which can deadlock.
        """
        if not self.ops:
            return
        awaited = [op for block in list(self.blocks.values()) for op in block.ops]
        for op in list(self.ops.values()):
            if (devices or op.on_host) and op not in awaited and op.is_complete is not None and op.is_complete():
                self.complete(op)

    def find(self, handle: Any) -> list[PendingOp]:
        return [op for op in list(self.ops.values()) if any(handle is known for known in op.handles)]

    def clear(self) -> None:
        self.ops.clear()
        self.blocks.clear()
