"""The methods of a job that move paused ranks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from distdebug.errors import UsageError
from distdebug.launcher import options as check
from distdebug.rank import protocol as p
from distdebug.recorded import RecordedJob
from distdebug.text.words import listing
from distdebug.views.fsdp import CYCLES, STATES, labels
from distdebug.views.report import Report

Ranks = int | Iterable[int] | None
_EVENTS = ("collective", "optimizer", "divergence")


class Stepping(RecordedJob):
    """Each method waits until the job is paused, sends the ranks on, and waits again as `wait` does."""

    def step(self, count: int = 1, *, ranks: Ranks = None, timeout: float | None = None) -> Report:
        """Go on to the next pause point, such as the next FSDP transition, or `count` of them further."""
        return self._go(p.Go(check.positive("count", count)), ranks, timeout)

    def until(
        self,
        event: str | None = None,
        *,
        unit: str | None = None,
        state: str | None = None,
        ranks: Ranks = None,
        timeout: float | None = None,
    ) -> Report:
        """Run to the next "collective", "optimizer" step or FSDP "divergence", or to a unit, a state or both."""
        if (event is None) == (unit is None and state is None) or event not in (None, *_EVENTS):
            raise UsageError(f"until takes one of {', '.join(map(repr, _EVENTS))}, or else unit= and state=.")
        if event is None:
            self.wait(timeout)
            self._check_goal(unit, state)
        return self._go(p.Go(goal=event or "fsdp", unit=unit, state=state), ranks, timeout)

    def next(self, *, ranks: Ranks = None, timeout: float | None = None) -> Report:
        """Run to the next line of your own code."""
        return self._go(p.Go(goal="line"), ranks, timeout)

    def resume(self, *, timeout: float | None = None) -> Report:
        """Run to the end, or to the next `breakpoint()`."""
        return self._go(p.Go(goal="end"), None, timeout)

    def wait(self, timeout: float | None = None) -> Report:
        raise NotImplementedError

    def _go(self, order: p.Go, ranks: Any, timeout: float | None) -> Report:
        raise NotImplementedError

    def _check_goal(self, unit: str | None, state: str | None) -> None:
        """A misspelt goal would never come, and the job would run to its end."""
        with self._view() as recording:
            units = [each for rank in recording.ranks for each in rank.fsdp.units.values()]
        paths = list(dict.fromkeys(each.path for each in units))
        if unit is not None and paths and unit not in (*paths, *labels(units)):
            raise UsageError(f"There is no FSDP unit {unit!r}: the units are {listing(paths)}.")
        foreign = {s for cycle in CYCLES.values() for s in cycle} - {s for each in units for s in CYCLES[each.library]}
        states = sorted({"UNSHARDED", *STATES} - (foreign if units else set()))
        if state is not None and state not in states:
            raise UsageError(f"There is no state {state!r}: the states are {', '.join(states)}.")

    def _step_actions(self) -> dict[str, Callable[..., object]]:
        """For buttons, which must not wait: a click blocks the kernel."""
        methods: dict[str, Callable[..., object]] = {
            "Step": self.step,
            "Until": self.until,
            "Next line": self.next,
            "Resume": self.resume,
        }
        return {label: partial(method, timeout=0) for label, method in methods.items()}
