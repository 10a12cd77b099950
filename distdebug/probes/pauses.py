"""Pause points. A probe says that it has reached one, and the launcher's latest order decides whether to stop."""

import sys
import threading
from dataclasses import dataclass, replace

from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev


@dataclass(frozen=True)
class Order:
    """How far to go. With no field set, that is to the next of the points that the run pauses on."""

    count: int = 1
    resume: bool = False


class Pauses:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changed = threading.Condition()
        self._kinds: frozenset[str] = frozenset()
        self._order = Order()
        self._paused = False

    def begin(self, kinds: frozenset[str]) -> None:
        self._kinds, self._order, self._paused = kinds, Order(), False

    def wanted(self, kind: ev.PauseKind) -> bool:
        return kind in self._kinds and self._recorder.active

    def reach(self, kind: ev.PauseKind, text: str) -> None:
        if not self.wanted(kind):
            return
        self._order = replace(self._order, count=self._order.count - 1)
        if self._order.count <= 0:
            self._pause(kind, text)

    def _pause(self, kind: ev.PauseKind, text: str) -> None:
        recorder = self._recorder
        with self._changed:
            self._paused = True
            recorder.write(ev.Paused(kind, text, recorder.site(recorder.frames(sys._getframe())).id))
            # In slices, because an interrupt's signal reaches only the main thread.
            while self._paused and not recorder.unwinding.is_set():
                self._changed.wait(0.1)
        if recorder.unwinding.is_set():
            raise KeyboardInterrupt

    def go(self, order: Order) -> None:
        """From the control thread. A rank that is not paused follows the order from where it is."""
        with self._changed:
            self._order = order
            if order.resume:
                self._kinds = frozenset()
            if self._paused:
                self._paused = False
                self._recorder.write(ev.Unpaused())
                self._changed.notify_all()
