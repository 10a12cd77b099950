"""What a timeline holds. The dashboard's canvas and the matplotlib figure both draw from this."""

from dataclasses import dataclass
from typing import NamedTuple

from distdebug.recording.phase_totals import NAMES
from distdebug.views.tracks import Track

PHASES = NAMES | {"span": "your spans"}


class Segment(NamedTuple):
    kind: str
    start: float
    end: float
    text: str
    """What the tooltip says."""
    labels: tuple[str, ...] = ()
    """What to write on the range, longest first. The first that fits is drawn."""
    depth: int = 0
    """How many spans are around a span."""


@dataclass(frozen=True)
class Window:
    """A stretch of the timeline. Times are seconds since the job began."""

    start: float
    end: float
    total: float
    lanes: list[list[Segment]]
    """For each rank, the ranges to draw. If the window is downsampled, these are only the user's spans."""
    shares: list[list[list[float]]]
    """For each rank and slot, the share of each of SUMMED. The first slot is the one that holds `start`."""
    slot: float
    sampled: bool
    """True if the ranges are too many to draw, so that the shares stand for them."""
    stacked: bool
    """True if a slot's shares are drawn above each other. In the thin lanes of many ranks they are side by side."""
    tracks: list[Track]
    marks: list[tuple[float, str]]
    blamed: list[int]
    notes: list[str]
