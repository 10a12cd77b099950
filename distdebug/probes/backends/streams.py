"""Follows ops through CUDA's streams with events, and works out where a stream is stuck."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from distdebug.probes.c10d.pending import PendingOp, PendingOps


@dataclass(slots=True, eq=False)
class Launch:
    """An op, or a batch of ops, on its way through a GPU."""

    ops: list[PendingOp]
    communicator: Hashable
    """NCCL runs the ops of one communicator in order."""
    start: Any
    """An event just before the launch, on the stream that issued it."""
    issued_at: float
    work: Any = None
    """Kept only until the program has waited for it, because it holds the op's tensors."""
    gate: Any = None
    """An event just before the place where a stream waits for the launch. `end` is just after that place."""
    end: Any = None
    stream: Any = None
    """The stream that waits for it."""
    has_started: bool = False
    reached: float | None = None

    @property
    def is_issued(self) -> bool:
        return self.work is not None or self.end is not None


class Streams:
    def __init__(self, pending: PendingOps) -> None:
        self._pending = pending
        self._clocks: dict[str, tuple[Any, float]] = {}
        self.launches: dict[PendingOp, Launch] = {}
        self.captures = 0
        """How many CUDA graphs are being captured. Querying an event from any thread would invalidate them."""
        self._closing = 0
        """How many communicators are being shut down or aborted. Asking a Work would block then, holding the GIL."""
        self.fault: RuntimeError | None = None
        """What a query raised. After a kernel has faulted, every CUDA call does."""

    def mark(self, device: str, *, timed: bool = False) -> Any:
        """Record an event on this thread's current stream."""
        event = torch.cuda.Event(enable_timing=timed)
        self._ask(lambda: event.record(torch.cuda.current_stream(device)))
        return event

    def begin(self, op: PendingOp, communicator: Hashable) -> Launch:
        return Launch([], communicator, self.mark(op.call.device, timed=True), time.time())

    def add(self, launch: Launch, op: PendingOp) -> None:
        op.on_host, op.find_reached = False, lambda: self._finish(op)
        with self._pending.lock:
            launch.ops.append(op)
            self.launches[op] = launch

    def follow(self, launch: Launch, work: Any) -> None:
        """Follow a launch that has just been issued. A synchronous one has no Work, and runs on the current stream."""
        if work is None:
            launch.gate = launch.start
            self._mark_end(launch)
        launch.work = work
        for op in launch.ops:
            op.is_complete = lambda: self._is_complete(launch)

    def waited(self, launch: Launch) -> None:
        """The current stream now waits for the launch, so an event there can take the place of the Work."""
        with self._pending.lock:
            self._mark_end(launch)
            launch.work = None
            for op in launch.ops:
                self._pending.detach(op)

    def _mark_end(self, launch: Launch) -> None:
        device = launch.ops[0].call.device
        launch.stream, launch.end = torch.cuda.current_stream(device), self.mark(device)

    @contextmanager
    def closing_communicators(self) -> Iterator[None]:
        with self._pending.lock:  # which a thread that is asking a Work holds
            self._pending.poll()
            self._closing += 1
        try:
            yield
        finally:
            self._closing -= 1

    def unfinished(self) -> list[Launch]:
        """Return the launches that have not been seen to finish, oldest first."""
        with self._pending.lock:
            self.launches = {op: launch for op, launch in self.launches.items() if self._pending.has(op)}
            return list(dict.fromkeys(self.launches.values()))

    def survey(self) -> tuple[list[Launch], list[Launch], list[Launch]]:
        """Return the launches that are running, the ones that a stream is stuck behind, and the ones still queued.

        A few events are queried for each communicator, however many launches it has.
        """
        running: dict[Hashable, Launch] = {}
        blocking, queued = [], []
        surveyed: set[Hashable] = set()
        with self._pending.lock:
            for launch in self.unfinished():
                key = launch.communicator
                if key not in surveyed and not launch.has_started:
                    launch.has_started = self._ask(launch.start.query)
                if key in running or not launch.has_started:
                    queued.append(launch)
                if key in surveyed or not launch.has_started:
                    surveyed.add(key)
                    continue
                at_gate = bool(launch.end) and self._ask(launch.gate.query)
                # Until its stream has come to the gate, nothing tells whether a launch without a Work has finished.
                if key not in running and (launch.work or at_gate) and not self._is_complete(launch):
                    running[key] = launch
                if launch.end and key in running:
                    surveyed.add(key)
                    running[key].stream = launch.stream
                    blocking += [running[key]] * at_gate
        return list(running.values()), blocking, queued

    def _is_complete(self, launch: Launch) -> bool:
        return self._ask(launch.end.query) if launch.end else not self._closing and self._ask(launch.work.is_completed)

    def _finish(self, op: PendingOp) -> float | None:
        """Return the time at which the GPU reached an op, measured from the op before it."""
        with self._pending.lock:
            launch = self.launches.pop(op, None)
            if launch and launch.reached is None and self._ask(launch.start.query):
                event, then = self._clocks.get(op.call.device) or (launch.start, launch.issued_at)
                # No event runs before it is recorded, so the clock is set right whenever a stream is idle.
                launch.reached = min(max(then + event.elapsed_time(launch.start) / 1000, launch.issued_at), time.time())
                self._clocks[op.call.device] = launch.start, launch.reached
            return launch.reached if launch else None

    def _ask(self, call: Callable[[], Any]) -> bool:
        if self.captures or self.fault:
            return False
        try:
            return bool(call())
        except RuntimeError as error:  # the program's own next CUDA call raises it too
            self.fault = error.with_traceback(None)
            return False
