"""Pause points. Probes say what they pass, and the launcher's latest order decides where to stop."""

import os
import pdb
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from distdebug.probes.frames import outwards
from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev


@dataclass(frozen=True)
class Order:
    """How far to go. With no goal, that is past `count` of the points that the run pauses on."""

    count: int = 1
    goal: str = ""
    """One of "fsdp" (the `unit` and `state`), "collective", "optimizer", "divergence", "line" or "end"."""
    unit: str | None = None
    state: str | None = None


class Pauses:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changed = threading.Condition()
        self._kinds: frozenset[str] = frozenset()
        self._order = Order()
        self._due = False
        self.paused = False
        self._earlier_tracer: Any = None

    def install(self, patches: Patches) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            patches.replace(sys, "breakpointhook", self._breakpoint)
        patches.replace(pdb, "set_trace", self._breakpoint)

    def begin(self, kinds: frozenset[str]) -> None:
        self._kinds, self._order, self.paused = kinds, Order(), False
        self._due = "fsdp" in kinds  # before the first transition

    def wanted(self, kind: ev.PauseKind) -> bool:
        goal = self._order.goal
        stepping = kind in self._kinds and not goal
        return (stepping or kind == goal or (kind, goal) == ("fsdp", "divergence")) and self._recorder.active

    def reach(self, kind: ev.PauseKind, text: str) -> None:
        """A point that is both counted and stopped at."""
        if self.wanted(kind):
            self._order = replace(self._order, count=self._order.count - 1)
            if self._order.count <= 0:
                self._pause(kind, text)

    def after_optimizer(self, _optimizer: Any) -> None:
        self.reach("optimizer", "the optimizer has stepped")

    def pass_transition(self, unit: ev.Unit, state: str, *, diverges: bool) -> None:
        """A transition is counted at once, but stopped at once it has had its effect."""
        order = self._order
        counts = (
            diverges
            if order.goal == "divergence"
            else order.unit in (None, unit.path, f"{unit.model}: {unit.path}") and order.state in (None, state)
        )
        if counts and self.wanted("fsdp"):
            self._order = replace(order, count=order.count - 1)
            self._due = self._order.count <= 0

    def pass_gather(self, unit: ev.Unit) -> None:
        if self._order.state == "UNSHARDED":
            self.pass_transition(unit, "UNSHARDED", diverges=False)

    def stop_if_due(self) -> None:
        if self._due and self.wanted("fsdp"):
            self._pause("fsdp", "")

    def go(self, order: Order) -> None:
        """From the control thread. A rank that is not paused follows the order from where it is."""
        with self._changed:
            # One that was held up by a peer has yet to stop for the transition that it has made.
            catching_up = self._due and not self.paused and order == Order()
            self._order, self._due = order, catching_up
            if self.paused:
                self.paused = False
                self._recorder.write(ev.Unpaused())
                self._changed.notify_all()

    def _pause(self, kind: ev.PauseKind, text: str) -> None:
        recorder = self._recorder
        frames = recorder.frames(sys._getframe(1))
        with self._changed:
            self.paused = True
            recorder.write(ev.Paused(kind, text, recorder.site(frames).id))
            # In slices, because an interrupt's signal reaches only the main thread.
            while self.paused and not recorder.unwinding.is_set():
                self._changed.wait(0.1)
        if recorder.unwinding.is_set():
            raise KeyboardInterrupt
        if self._order.goal == "line":
            self._trace_to_next_line()

    def _breakpoint(self, *_args: Any, **_kwargs: Any) -> None:
        if self._recorder.active:
            self._pause("breakpoint", "breakpoint()")

    def _trace_to_next_line(self) -> None:
        """Stop at the next line of the user's innermost frame, or of its callers once it has returned."""
        users = [f for f in outwards(sys._getframe()) if self._recorder.files.is_users(f.f_code.co_filename)]
        if sys.gettrace() is not self._no_tracing:
            self._earlier_tracer = sys.gettrace()
        for frame in users:
            frame.f_trace = self._on_line
        sys.settrace(self._no_tracing)

    @staticmethod
    def _no_tracing(*_: Any) -> None:
        return None

    def _on_line(self, frame: FrameType, event: str, _argument: Any) -> Callable[..., Any] | None:
        if event == "line" and self._order.goal == "line":
            self._pause("breakpoint", "the next line")
        if self._order.goal != "line":
            sys.settrace(self._earlier_tracer)
        return self._on_line
