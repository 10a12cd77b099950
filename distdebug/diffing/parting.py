"""A step in which two runs differ, and what the findings about it share."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from distdebug.diagnose.findings import Finding, quoting
from distdebug.diffing.alignment import Alignment
from distdebug.diffing.pairs import Pair, Tensors
from distdebug.diffing.runs import Step
from distdebug.recording import events as ev
from distdebug.text.words import capital, listing, ordinal, who

Differs = Literal["weights", "data", "rng", "lr", "optimizer", "gradients"]
T = TypeVar("T")

_SHORT_MANTISSA = 2**13
"""The checksum of float32 values that went through 16 bits is a multiple of this."""


@dataclass
class Parting:
    """A step that differs, on each rank that has it in both runs."""

    alignment: Alignment
    update: int
    agreed: int | None
    """The latest update before it that was compared."""
    is_exact: bool = True
    """False once rounding has made the weights differ."""

    @property
    def pairs(self) -> dict[int, Pair]:
        return self.alignment.steps[self.update]

    @property
    def first(self) -> str:
        return self.alignment.first.name

    @property
    def second(self) -> str:
        return self.alignment.second.name

    @property
    def is_resume(self) -> bool:
        return self.alignment.offset > 0

    @property
    def is_late(self) -> bool:
        """Whether the runs parted in some earlier step, which has no fingerprint."""
        previous = self.alignment.offset if self.agreed is None else self.agreed
        return self.update > previous + 1 and any(pair.weights for pair in self.pairs.values())

    def where(self, look: Callable[[Pair], T | None]) -> dict[int, T]:
        return {rank: found for rank, pair in self.pairs.items() if (found := look(pair))}

    def finding(
        self, differs: Differs, ranks: Iterable[int], what: str, why: Iterable[str], hint: str, *lines: ev.Frame | None
    ) -> Finding:
        """Make a finding. The user's `lines` come first, and then the load, the step and the save."""
        alignment, ranks = self.alignment, sorted(ranks)
        step, save, number = self.pairs[ranks[0]].second, alignment.save, alignment.first.number(self.update)
        own = f" (the {ordinal(step.event.step)} of {self.second})" * self.is_resume
        on = "every rank" if len(ranks) == len(alignment.first.recording.ranks) > 1 else who(ranks)
        summary = f"{'By' if self.is_late and self.is_exact else 'In'} step {number}{own}, on {on}, {what}."
        if self.is_late and self.is_exact:
            agreed = "" if self.agreed is None else f"The runs agree in step {alignment.first.number(self.agreed)}. "
            why = [*why, f'{agreed}To find the exact step, record both runs with silent_checks="every-step".']
        usual = [self.load("checkpoint"), step.line(step.event.site), save.line if save else None]
        told = quoting(ranks, summary, " ".join(filter(None, why)), hint, [*lines, *usual])
        return Finding(
            "silent", "runs-differ", "error", ranks, summary, told.evidence, hint, told.locations, differs=differs
        )

    def load(self, what: str) -> ev.Frame | None:
        """Return the second run's line that loaded something: the latest, unless another is known to matter."""
        save = self.alignment.save
        loads = reversed(self.alignment.second.loads(what))
        known = (save and save.event.checkpoint) or None
        best = max(loads, key=lambda it: (it.event.checkpoint == known, bool(it.event.missing)), default=None)
        return best.line if best else None

    def loaded_at(self, site_in: Callable[[Step], int | None]) -> dict[int, ev.Frame | None]:
        """Return the line at which each rank of the second run restored something, for those that did."""
        sites = {rank: site_in(pair.second) for rank, pair in self.pairs.items()}
        return {rank: self.pairs[rank].second.line(site) for rank, site in sites.items() if site is not None}

    def not_loaded(self, loaded: Collection[int], ranks: Iterable[int], call: str) -> str:
        """Say so if some of `ranks` of a resumed run are not among those that `loaded` something."""
        if not self.is_resume or set(ranks) <= set(loaded):
            return ""
        return f"Only {who(loaded)} called {call}." if loaded else f"{capital(self.second)} never called {call}."

    def step_with(self, rank: int, look: Callable[[Step], bool]) -> int | None:
        """Return the number of the nearest other step of the first run in which a rank's fingerprint passes a test."""
        steps = self.alignment.first.steps
        found = (update for update, by_rank in steps.items() if rank in by_rank and look(by_rank[rank]))
        others = [update for update in found if update != self.update]
        return self.alignment.first.number(min(others, key=lambda it: abs(it - self.update))) if others else None


def names_of(tensors: Iterable[Tensors]) -> str:
    return listing([f"`{name}`" for name in dict.fromkeys(b.about.name for _, b in tensors)], 3)


def on_all_ranks(found: dict[int, list[Tensors]]) -> list[Tensors]:
    return [each for tensors in found.values() for each in tensors]


def is_shortened(values: Iterable[tuple[int, int]]) -> bool:
    return all(a % _SHORT_MANTISSA and b and not b % _SHORT_MANTISSA for a, b in values)
