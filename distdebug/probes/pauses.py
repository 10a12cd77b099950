"""Pause points. Probes say what they pass, and the launcher's latest order decides where to stop."""

import os
import pdb
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from distdebug.probes.base import Context, Probe
from distdebug.probes.frames import outwards
from distdebug.recording import events as ev


@dataclass(frozen=True)
class Order:
    """How far to go. With no goal, that is past `count` of the points that the run pauses on."""

    count: int = 1
    goal: str = ""
    """One of "fsdp" (the `unit` and `state`), "collective", "optimizer", "divergence", "line" or "end"."""
    unit: str | None = None
    state: str | None = None


class Pauses(Probe):
    name = "pauses"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._changed = threading.Condition()
        self._kinds: frozenset[str] = frozenset()
        self._order = Order()
        self.is_due = False
        """Whether the rank has made the transition that it should stop for, and has yet to stop."""
        self.paused = False
        self._earlier_tracer: Any = None

    def install(self) -> None:
        if not self.context.settings.launched:
            return
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self.patches.replace(sys, "breakpointhook", self._breakpoint)
        self.patches.replace(pdb, "set_trace", self._breakpoint)

    def begin(self, kinds: frozenset[str]) -> None:
        self._kinds, self._order, self.paused = kinds, Order(), False
        self.is_due = "fsdp" in kinds  # before the first transition

    def wanted(self, kind: ev.PauseKind) -> bool:
        goal = self._order.goal
        stepping = kind in self._kinds and not goal
        return (stepping or kind == goal or (kind, goal) == ("fsdp", "divergence")) and self.recorder.active

    def reach(self, kind: ev.PauseKind, text: str) -> None:
        """Count a pause point, and stop there if the order says so."""
        if self.wanted(kind):
            self._order = replace(self._order, count=self._order.count - 1)
            if self._order.count <= 0:
                self._pause(kind, text)

    def pass_transition(self, unit: ev.Unit, state: str, *, diverges: bool) -> None:
        """Count a transition. The rank stops for it later, once it has had its effect."""
        order = self._order
        counts = (
            diverges
            if order.goal == "divergence"
            else order.unit in (None, unit.path, f"{unit.model}: {unit.path}") and order.state in (None, state)
        )
        if counts and self.wanted("fsdp"):
            self._order = replace(order, count=order.count - 1)
            self.is_due = self._order.count <= 0

    def pass_gather(self, unit: ev.Unit) -> None:
        if self._order.state == "UNSHARDED":
            self.pass_transition(unit, "UNSHARDED", diverges=False)

    def stop_if_due(self) -> None:
        if self.is_due and self.wanted("fsdp"):
            self._pause("fsdp", "")

    def go(self, order: Order) -> None:
        """Take a new order, from the control thread. A rank that is not paused follows it from where it is."""
        with self._changed:
            # One that was held up by a peer has yet to stop for the transition that it has made.
            catching_up = self.is_due and not self.paused and order == Order()
            self._order, self.is_due = order, catching_up
            if self.paused:
                self.paused = False
                self.recorder.write(ev.Unpaused())
                self._changed.notify_all()

    def _pause(self, kind: ev.PauseKind, text: str) -> None:
        recorder = self.recorder
        frames = recorder.frames(sys._getframe(1))
        with self._changed:
            self.paused = True
            recorder.write(ev.Paused(kind, text, recorder.site(frames).id))
            # In slices, because an interrupt's signal reaches only the main thread.
            while self.paused and not recorder.interrupted.is_set():
                self._changed.wait(0.1)
        if recorder.interrupted.is_set():
            raise KeyboardInterrupt
        if self._order.goal == "line":
            self._trace_to_next_line()

    def _breakpoint(self, *_args: Any, **_kwargs: Any) -> None:
        if self.recorder.active:
            self._pause("breakpoint", "breakpoint()")

    def _trace_to_next_line(self) -> None:
        """Stop at the next line of the user's innermost frame, or of its callers once it has returned."""
        users = list(filter(self.recorder.files.is_users_frame, outwards(sys._getframe(1))))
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
