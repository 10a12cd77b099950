"""Ops from the moment that they are checked and issued until they are known to be complete."""

import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from distdebug.probes.base import Context
from distdebug.probes.c10d.shared_signatures import SharedSignatures, Term
from distdebug.recording import events as ev


class PendingOp(Struct, eq=False):  # a Struct is made without running any Python
    id: int
    call: ev.Call
    channel: str
    on_host: bool = True
    is_complete: Callable[[], bool] | None = None
    handles: list[Any] = []
    """The op's Work and futures. While they are kept, torch hands the user these same objects."""
    keys: list[int] = []
    """The ids of its handles and the addresses of its output storages, by which a wait finds the op."""
    find_source: Callable[[], int] | None = None
    find_reached: Callable[[], float | None] | None = None
    """Gives the time at which a GPU reached the op, once the op is complete."""


class Block(Struct, frozen=True):
    """A thread is inside a call that returns only when these ops are complete."""

    ops: list[PendingOp]
    kind: ev.WaitKind
    since: float
    queued: tuple[int, ...] = ()


class PendingOps:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._signatures = context.get(SharedSignatures)
        self._by_key: dict[int, list[PendingOp]] = {}
        self.lock = threading.RLock()
        self.channels: dict[str, dict[int, PendingOp]] = {}
        """The ops of each channel that has any, oldest first."""
        self.latest = 0
        self.blocks: dict[int, Block] = {}
        """The blocked threads, by their ids."""
        self.issuing_threads: set[int] = set()

    def begin(
        self, call: ev.Call, channel: str, seq: int, terms: list[Term], key: str = "", handling: ev.Error | None = None
    ) -> tuple[PendingOp, bool]:
        """Record an op that is about to be issued. Returns it, and whether a peer has issued a conflicting one."""
        op = PendingOp(self._recorder.new_id(), call, channel)
        posted = self._signatures.post(terms, seq)
        self._recorder.write(ev.Issued(op.id, call.id, seq, key, handling))
        with self.lock:
            self.channels.setdefault(channel, {})[op.id] = op
        self.latest = op.id
        self.issuing_threads.add(threading.get_ident())
        return op, self._signatures.conflict(posted)

    def fits(self, call: ev.Call, seq: int, terms: list[Term], size: int) -> bool:
        """Whether a transfer conflicts with its other end only in that the recv's buffer is the larger one."""
        theirs = None if call.peer is None else self._signatures.size_of(call.peer, terms[0][0], seq)
        if theirs is None or (size > theirs if call.op == "send" else size < theirs):
            return False
        return not self._signatures.conflict(self._signatures.post(terms[1:], seq))

    def hold(self, op: PendingOp) -> None:
        """Stop here until an interrupt. Raising at once would lose the user's frames, and break DDP in a backward."""
        self.block([op], "held")
        self._recorder.interrupted.wait()
        raise KeyboardInterrupt

    def block(self, ops: list[PendingOp], kind: ev.WaitKind) -> None:
        self.blocks[threading.get_ident()] = Block(ops, kind, time.time())

    def unblock(self, *, failed: bool) -> float:
        """End this thread's block, and return when it began. Ops that failed stay unfinished in the recording."""
        block = self.blocks.pop(threading.get_ident())
        for op in block.ops if failed else ():
            self.forget(op)
        return block.since

    def attach(self, op: PendingOp, handle: Any, *storages: int) -> None:
        """Let a wait for this Work or future, or for one of these storages, find the op."""
        with self.lock:
            if op.id in self.channels.get(op.channel, ()):
                op.handles.append(handle)
                for key in (id(handle), *storages):
                    op.keys.append(key)
                    self._by_key.setdefault(key, []).append(op)

    def detach(self, op: PendingOp) -> None:
        """Let go of an op's Work, which holds its tensors."""
        with self.lock:
            for key in op.keys:
                if len(ops := self._by_key[key]) > 1:
                    ops.remove(op)
                else:
                    del self._by_key[key]
            op.keys, op.handles = [], []

    def find(self, key: int) -> list[PendingOp]:
        return list(self._by_key.get(key, ()))

    def has(self, op: PendingOp) -> bool:
        return op.id in self.channels.get(op.channel, ())

    def all(self) -> list[PendingOp]:
        with self.lock:
            return [op for ops in self.channels.values() for op in ops.values()]

    def forget(self, op: PendingOp) -> bool:
        """Stop following an op. Returns whether it was still pending."""
        with self.lock:
            ops = self.channels.get(op.channel)
            if ops is None or ops.pop(op.id, None) is None:
                return False
            self.detach(op)
            if not ops:
                del self.channels[op.channel]
            return True

    def complete(self, op: PendingOp, since: float | None = None) -> None:
        if self.forget(op):
            source, reached = op.find_source and op.find_source(), op.find_reached and op.find_reached()
            self._recorder.write(ev.Completed(op.id, source, since, reached))
            op.is_complete = op.find_source = op.find_reached = None

    def poll(self) -> None:
        """Notice the ops that have completed with nobody waiting in Python, as DDP's and NCCL's do.

        Only the oldest op of each channel is asked. Callbacks would be more exact, but they make gloo's threads take
        the GIL, which can deadlock.
        """
        if not self.channels:
            return
        with self.lock:
            awaited = {op for block in list(self.blocks.values()) for op in block.ops if op.on_host}
            for ops in list(self.channels.values()):
                while (
                    (op := next(iter(ops.values()), None)) and op not in awaited and op.is_complete and op.is_complete()
                ):
                    self.complete(op)

    def clear(self) -> None:
        with self.lock:
            for table in (self.channels, self._by_key, self.blocks):
                table.clear()
