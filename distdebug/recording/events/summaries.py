"""What stands in for the details that a long recording has dropped. For steps, see `Step.folded`."""

from typing import Annotated

from msgspec import Meta, field

from distdebug.recording.events.values import Event

PHASES = ("data", "forward", "backward", "optimizer", "wait", "other")
"""The phases that exclude each other: a wait inside a backward counts as waiting only."""


class Dropped(Event):
    """How many completed ops and FSDP transitions of one run were dropped."""

    ops: tuple[tuple[tuple[int, ...], int], ...]
    """How many came from each stack, which is given as the sites that make it up."""
    channels: dict[str, int]
    """How many were in each channel, in all runs of this process so far."""
    transitions: int = 0
    forwards: dict[int, int] = field(default_factory=dict)
    """How many of those transitions began a forward, by their unit's id."""


class TimeSpent(Event):
    """The seconds that a rank spent in each of `PHASES`, in a stretch whose details were dropped."""

    since: float
    seconds: Annotated[tuple[float, ...], Meta(min_length=len(PHASES), max_length=len(PHASES))]
