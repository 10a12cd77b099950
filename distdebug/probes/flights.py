"""Ops from the moment they are checked and issued until they are known to be complete."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distdebug.probes.board import Board, Claim
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev


@dataclass(slots=True, eq=False)
class Flight:
    id: int
    call: ev.Call
    on_host: bool = True
    """Otherwise a wait only orders CUDA streams, and returns before the op has run."""
    is_complete: Callable[[], bool] | None = None
    handles: list[Any] = field(default_factory=list)
    """Its Work and futures. While they are kept, torch hands the user these same objects."""
    outputs: tuple[int, ...] = ()
    """The addresses of its output storages, by which `wait_tensor` finds it."""
    find_source: Callable[[], int] | None = None


@dataclass(slots=True, eq=False)
class Block:
    """A thread inside a call that returns only when these ops are complete."""

    flights: list[Flight]
    kind: ev.WaitKind
    since: float


class Flights:
    def __init__(self, recorder: Recorder, board: Board) -> None:
        self._recorder = recorder
        self._board = board
        self.pending: dict[int, Flight] = {}
        self.blocks: dict[int, Block] = {}
        """By thread id."""
        self.issuers: set[int] = set()
        """The threads that have issued ops."""

    def begin(
        self, call: ev.Call, seq: int, claims: list[Claim], key: str = "", handling: ev.Error | None = None
    ) -> Flight:
        """Record an op that is about to be issued. If a peer has issued a conflicting one, hold the rank."""
        if self._recorder.unwinding.is_set():
            raise KeyboardInterrupt
        flight = Flight(self._recorder.new_id(), call)
        posted = self._board.post(claims, seq)
        self._recorder.write(ev.Issued(flight.id, call.id, seq, key, handling))
        self.pending[flight.id] = flight
        self.issuers.add(threading.get_ident())
        if self._board.contradicted(posted):
            # Raising here would lose the user's frames, and inside a backward it would break DDP.
            with self.blocked([flight], "held"):
                self._recorder.unwinding.wait()
            raise KeyboardInterrupt
        return flight

    def blocked(self, flights: list[Flight], kind: ev.WaitKind = "blocked") -> "_Blocking":
        return _Blocking(self, Block(flights, kind, time.time()))

    def complete(self, flight: Flight, since: float | None = None) -> None:
        if self.pending.pop(flight.id, None):
            source = flight.find_source() if flight.find_source else None
            self._recorder.write(ev.Completed(flight.id, source, since))

    def sweep(self, *, devices: bool = True) -> None:
        """Notice the ops that have completed with nobody waiting in Python, as DDP's do.

        Callbacks would be more exact, but they make gloo's threads take the GIL, which can deadlock.
        """
        if not self.pending:
            return
        awaited = [flight for block in list(self.blocks.values()) for flight in block.flights]
        for flight in list(self.pending.values()):
            may_ask = (devices or flight.on_host) and flight not in awaited
            if may_ask and flight.is_complete is not None and flight.is_complete():
                self.complete(flight)

    def find(self, handle: Any) -> list[Flight]:
        return [f for f in list(self.pending.values()) if any(handle is known for known in f.handles)]


class _Blocking:
    """Not a generator, which would cost each collective several microseconds more."""

    __slots__ = ("_block", "_flights")

    def __init__(self, flights: Flights, block: Block) -> None:
        self._flights, self._block = flights, block

    def __enter__(self) -> None:
        self._flights.blocks[threading.get_ident()] = self._block

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:  # they will never complete, and the recording should say so
            for flight in self._block.flights:
                self._flights.pending.pop(flight.id, None)
        self._flights.blocks.pop(threading.get_ident(), None)
