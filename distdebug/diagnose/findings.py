"""What a diagnosis says."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.text.words import columns, paragraphs

Family = Literal["crash", "desync", "deadlock", "stuck", "device", "silent", "slow"]
Severity = Literal["error", "warning", "info"]

_MOST_LOCATIONS = 8


@dataclass(frozen=True)
class Location:
    """A line of the user's code, and the ranks that it matters for."""

    ranks: list[int]
    file: str
    line: int


@dataclass(frozen=True)
class Finding:
    """Who, where, why and what to try. `ranks` are those at fault, not those that merely waited."""

    family: Family
    rule: str
    severity: Severity
    ranks: list[int]
    summary: str
    evidence: str
    hint: str
    locations: list[Location]

    def __str__(self) -> str:
        error = {"crash": "Failed", "device": "Failed", "stuck": "Stuck"}.get(self.family, "Hang")
        error = "Mismatch" if self.rule.startswith("different-") and self.rule != "different-op" else error
        title = {"error": error, "warning": "Warning", "info": "Note"}[self.severity]
        return paragraphs(f"{title}: {self.summary}", self.evidence, self.hint and f"Try: {self.hint}")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


Place = tuple[list[int], Frame]


def silent(rule: str, ranks: list[int], summary: str, why: str, hint: str, lines: Iterable[Frame | None]) -> Finding:
    """A warning about a job that runs but is wrong. Its lines come most telling first."""
    frames = list({frame.place: frame for frame in lines if frame and frame.user}.values())
    quoted = columns([[frame.place, frame.code] for frame in frames])
    where = [Location(ranks, frame.file, frame.line) for frame in frames]
    return Finding("silent", rule, "warning", ranks, summary, paragraphs(quoted, why), hint, where)


def locate(stacks: Iterable[tuple[list[int], Stack]], telling: Iterable[Place] = ()) -> list[Location]:
    """Each stack's innermost user line, then the `telling` lines, then the stacks' callers."""
    columns = [[(ranks, frame) for frame in reversed(user_frames(stack))] for ranks, stack in stacks]
    levels = [[place for place in level if place] for level in zip_longest(*columns)] or [[]]
    merged: dict[tuple[str, int], set[int]] = {}
    for ranks, frame in (*levels[0], *telling, *(place for level in levels[1:] for place in level)):
        merged.setdefault((frame.file, frame.line), set()).update(ranks)
    return [Location(sorted(ranks), *at) for at, ranks in merged.items()][:_MOST_LOCATIONS]
