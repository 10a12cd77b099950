"""What a diagnosis says."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from distdebug.diagnose.registry import Family, Severity, declaration, usual_title
from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.text.controls import visible
from distdebug.text.words import columns, paragraphs

_MOST_LOCATIONS = 8

Place = tuple[list[int], Frame]
"""A line, with the ranks that it matters for."""


@dataclass(frozen=True)
class Location:
    """A line of the user's code, and the ranks that it matters for."""

    ranks: list[int]
    file: str
    line: int


@dataclass(frozen=True)
class Finding:
    """Who, where, why and what to try. `ranks` are the ranks at fault, not the ones that merely waited."""

    family: Family
    rule: str
    severity: Severity
    ranks: list[int]
    summary: str
    evidence: str
    hint: str
    locations: list[Location]
    _title: str = field(default="", compare=False, repr=False)
    """Overrides the rule's title."""
    differs: str | None = field(default=None, kw_only=True)
    """Only from `diff`: the first thing in which the two runs part."""

    def __str__(self) -> str:
        hint = self.hint and f"Try: {self.hint}"
        return visible(paragraphs(f"{title(self)}: {self.summary}", self.evidence, hint))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def title(finding: Finding) -> str:
    """Return the word that a finding's text begins with, such as "Hang"."""
    rule = declaration(finding.rule, finding.severity)
    return finding._title or (rule.title if rule else usual_title(finding.family, finding.severity))


@dataclass(frozen=True)
class Explanation:
    """A rule's answer. The rule's declaration supplies the rest of the `Finding`."""

    ranks: list[int]
    summary: str
    evidence: str
    hint: str
    locations: list[Location]
    family: Family | None = None
    """Overrides the declared family."""
    order: int | None = None
    """Overrides the declared order. A high number makes an answer count only if no rule before it has one."""


def quoting(ranks: list[int], summary: str, why: str, hint: str, lines: Iterable[Frame | None]) -> Explanation:
    """Make an explanation whose evidence begins by quoting the user's lines. Give the most useful line first."""
    frames = list({frame.place: frame for frame in lines if frame and frame.user}.values())
    quoted = columns([[frame.place, frame.code] for frame in frames])
    where = [Location(ranks, frame.file, frame.line) for frame in frames]
    return Explanation(ranks, summary, paragraphs(quoted, why), hint, where)


def locate(stacks: Iterable[tuple[list[int], Stack]], causes: Iterable[Place] = ()) -> list[Location]:
    """List each stack's innermost user line, then the lines of the `causes`, then the stacks' callers."""
    chains = [[(ranks, frame) for frame in reversed(user_frames(stack))] for ranks, stack in stacks]
    levels = [[place for place in level if place] for level in zip_longest(*chains)] or [[]]
    merged: dict[tuple[str, int], set[int]] = {}
    for ranks, frame in (*levels[0], *causes, *(place for level in levels[1:] for place in level)):
        merged.setdefault((frame.file, frame.line), set()).update(ranks)
    return [Location(sorted(ranks), *at) for at, ranks in merged.items()][:_MOST_LOCATIONS]
