"""One rank's FSDP history: each transition, with what FSDP did because of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from distdebug.recording import events as ev


@dataclass(slots=True)
class StateChange:
    """A unit's transition, with the gathers, frees and collectives that belong to it."""

    unit: ev.Unit
    before: str
    after: str
    t: float
    recomputing: bool
    cut_short: bool
    actions: list[ev.UnitAction]
    calls: list[ev.Call]


def begins_forward(transition: ev.Transition | StateChange) -> bool:
    return transition.before == "IDLE" and transition.after.startswith("FORWARD")


@dataclass
class FsdpHistory:
    """A rank's transitions in order. Work that FSDP does just before it sets a state is filed under that transition."""

    units: dict[int, ev.Unit] = field(default_factory=dict)
    changes: list[StateChange] = field(default_factory=list)
    _early_actions: list[ev.UnitAction] = field(default_factory=list)
    _early_calls: list[ev.Call] = field(default_factory=list)
    _prefetched: set[int] = field(default_factory=set)

    def add_transition(self, event: ev.Transition) -> None:
        unit, done = self.units[event.unit], (self._early_actions, self._early_calls)
        how = event.recomputing, event.cut_short
        self.changes.append(StateChange(unit, event.before, event.after, event.t, *how, *done))
        self._early_actions, self._early_calls = [], []

    def add_action(self, action: ev.UnitAction) -> None:
        path = self.units[action.unit].path
        if action.what == "prefetch":
            self._prefetched.add(action.unit)
        elif action.what == "free":
            self._prefetched.discard(action.unit)
        early = (
            not self.changes
            or (action.what == "free" and "POST" not in self.changes[-1].after)
            or (action.what == "gather" and action.unit not in self._prefetched and not self._has_begun(path))
        )
        (self._early_actions if early else self.changes[-1].actions).append(action)

    def add_call(self, call: ev.Call) -> None:
        gathers = call.op == "all_gather" and call.role is not ev.Role.PREFETCH
        early = not self.changes or (gathers and not self._has_begun(call.unit))
        (self._early_calls if early else self.changes[-1].calls).append(call)

    def _has_begun(self, path: str) -> bool:
        return self.changes[-1].unit.path == path and self.changes[-1].after != "IDLE"
