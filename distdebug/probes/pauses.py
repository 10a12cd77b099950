"""Pause points. Probes say what they pass, and the launcher's latest order decides where to stop."""

import os
import pdb
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any
from unittest.mock import patch

from torch.utils.data import dataloader

from distdebug.options import PAUSE_KINDS
from distdebug.probes import child_breakpoints
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.frames import outwards
from distdebug.probes.tracing import Tracer
from distdebug.recording import events as ev

_STEPS = ("line", "call")


class Pauses(Probe):
    name = "pauses"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._changed = threading.Condition()
        self._turn = threading.RLock()
        """Held by the thread that is paused. Other threads that come to a pause wait for their turn."""
        self._tracer = Tracer(self.recorder.files, self._on_line)
        self._events = context.settings.folder.events(self.recorder.rank)
        self._kinds: frozenset[str] = frozenset()
        self._breakpoints: frozenset[str] = frozenset()
        self._in_run = False
        self.order = ev.Order()
        self._left = 1
        """How many more points the order wants passed."""
        self.is_due = False
        """Whether the rank has made the transition that it should stop for, and has yet to stop."""
        self.is_stepped = False
        """Whether this run has `pause_on`, or has been given an order."""
        self.paused = False
        self.paused_in: FrameType | None = None
        """The innermost frame of the paused thread."""
        self.outermost: FrameType | None = None
        """The user's outermost function at the latest pause, kept in case a step runs past its end."""

    def install(self) -> None:
        if not self.context.settings.launched:
            return
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self.patches.replace(sys, "breakpointhook", self._breakpoint)
            self.observe(dataloader._MultiProcessingDataLoaderIter, "__init__", self._start_workers)
        self.patches.replace(pdb, "set_trace", self._breakpoint)

    def _start_workers(self, *_args: Any, **_kwargs: Any) -> Observation:
        with patch.dict(os.environ, child_breakpoints.environment(self._events)):
            yield None

    def begin(self, pause_on: frozenset[str]) -> None:
        self._kinds, self.order, self._left = pause_on.intersection(PAUSE_KINDS), ev.Order(), 1
        self._in_run, self.is_stepped, self.outermost = True, bool(pause_on), None
        self.is_due = "fsdp" in pause_on  # before the first transition
        self.break_at(pause_on - self._kinds)

    def end(self) -> None:
        """Stop pausing. A run is not over while one of its threads is paused."""
        with self._turn:
            self._kinds, self.order, self._in_run, self.is_due = frozenset(), ev.Order(), False, False
            self._tracer.step("")
            self.break_at(())

    def break_at(self, places: Iterable[str]) -> None:
        self._breakpoints = frozenset(places)
        self._tracer.stop_at(filter(None, (*self._breakpoints, self.order.place)) if self._in_run else ())

    def wanted(self, kind: ev.PauseKind) -> bool:
        goal = self.order.goal
        stepping = kind in self._kinds and goal == "pause"
        return (stepping or kind == goal or (kind, goal) == ("fsdp", "divergence")) and self.recorder.active

    def reach(self, kind: ev.PauseKind, text: str) -> None:
        """Count a pause point, and stop there if the order says so."""
        if self.wanted(kind) and self._count():
            self._pause(kind, text)

    def _count(self) -> bool:
        """Count a point of the kind that the order wants. Returns whether it is the last."""
        self._left -= 1
        return self._left <= 0

    def pass_transition(self, unit: ev.Unit, state: str, *, diverges: bool) -> None:
        """Count a transition. The rank stops for it later, once it has had its effect."""
        order = self.order
        counts = (
            diverges
            if order.goal == "divergence"
            else order.unit in (None, unit.path, f"{unit.model}: {unit.path}") and order.state in (None, state)
        )
        if counts and self.wanted("fsdp"):
            self.is_due = self._count()

    def pass_gather(self, unit: ev.Unit) -> None:
        if self.order.state == "UNSHARDED":
            self.pass_transition(unit, "UNSHARDED", diverges=False)

    def stop_if_due(self) -> None:
        if self.is_due and self.wanted("fsdp"):
            self._pause("fsdp", "")

    def go(self, order: ev.Order) -> None:
        """Take a new order, from the control thread. A rank that is not paused follows it from where it is."""
        with self._changed:
            # One that was held up by a peer has yet to stop for the transition that it has made.
            is_one_step = order.goal in ("pause", "fsdp") and (order.count, order.unit, order.state) == (1, None, None)
            self.is_due = self.is_due and not self.paused and is_one_step
            self.order, self._left, self.is_stepped = order, order.count, True
            self.break_at(self._breakpoints)
            if order.goal == "end":
                self.outermost = None
            if self.paused:
                self.paused = False
                self.recorder.write(ev.Unpaused())
                self._changed.notify_all()

    def on_forward(self, forward: Forward) -> None:
        # The job goes on after that function has returned, so its tensors must not be kept.
        if self.outermost and self.outermost not in outwards(sys._getframe(1)):
            self.outermost = None

    def _pause(self, kind: ev.PauseKind, text: str, *, early: bool = False) -> None:
        recorder, thread = self.recorder, threading.current_thread()
        frames = recorder.frames(sys._getframe(1))
        functions = [it for it in frames if recorder.files.is_users_frame(it) and it.f_code.co_name != "<module>"]
        # Autograd's threads, which Python did not start, work for the main one.
        is_main = thread is threading.main_thread() or isinstance(thread, threading._DummyThread)
        with self._turn, self._changed:
            if not self._in_run:
                print("[distdebug] A thread's breakpoint was ignored, because its run has ended.", file=sys.stderr)
                return
            self.paused, self.paused_in, self.outermost = True, frames[0], functions[-1] if functions else None
            recorder.write(ev.Paused(kind, text, recorder.site(frames).id, "" if is_main else thread.name, early))
            try:
                # In slices, because an interrupt's signal reaches only the main thread.
                while self.paused and not recorder.interrupted.is_set():
                    self._changed.wait(0.1)
            finally:
                self.paused, self.paused_in = False, None
        if recorder.interrupted.is_set():
            raise KeyboardInterrupt
        goal = self.order.goal
        self._tracer.step("line" if goal == "line" else "call" if goal == "call" else "")

    def _breakpoint(self, *_args: Any, **_kwargs: Any) -> None:
        self._stop_at_breakpoint("breakpoint()")

    def _stop_at_breakpoint(self, text: str, place: str = "") -> None:
        if not self.recorder.in_rank:
            child_breakpoints.explain(self._events, self.recorder.files)
        elif self.recorder.active:
            is_goal = self.order.goal in ("pause", "end", *_STEPS) or (place and place == self.order.place)
            self._pause("breakpoint", text, early=not is_goal)

    def _on_line(self, place: str) -> None:
        if place:
            self._stop_at_breakpoint("a breakpoint" if place in self._breakpoints else "the line to run to", place)
        elif self.order.goal not in _STEPS or not self.recorder.active:
            self._tracer.step("")
        elif self._count():
            self._pause("breakpoint", "the next line")
