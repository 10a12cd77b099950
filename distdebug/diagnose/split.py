"""Ranks that have gone different ways, and the finding that explains it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Place
from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks


@dataclass(eq=False)
class Side:
    """Ranks that are at the same op, or, with no op, that have nothing more to run."""

    ranks: list[int]
    op: Op | None
    first: Rank

    @property
    def stack(self) -> ev.Stack:
        return self.op.stack if self.op else ()

    @property
    def purpose(self) -> str:
        return self.op.call.purpose if self.op else ""

    @cached_property
    def steps(self) -> list[ev.Step]:
        """What came before the op, outside `join()`, under which counts may differ."""
        steps = (step for step in self.first.run.steps if not step.join)
        return [step for step in steps if self.op is None or step.t <= self.op.start]

    @cached_property
    def forwards(self) -> list[ev.Step]:
        """Of DDP and FSDP models if there are any, since the rest issue nothing."""
        forwards = [step for step in self.steps if step.kind == "forward"]
        return (
            [step for step in forwards if step.wrapper]
            if self.first.run.models
            else ([step for step in forwards if step.wrapper] or forwards)
        )

    def count(self, kind: ev.StepKind) -> int:
        return sum(step.kind == kind for step in self.steps)

    def stack_of(self, step: ev.Step) -> ev.Stack:
        return self.first.sites[step.site]


@dataclass
class Split:
    job: Analysis
    sides: list[Side]
    """Smallest first."""

    @classmethod
    def of(cls, job: Analysis, ops: dict[int, Op | None], key: Callable[[Op], Hashable]) -> "Split":
        groups = group_ranks(ops, lambda op: op and key(op))
        sides = [Side(ranks, op, job.ranks[ranks[0]]) for ranks, op in groups]
        return cls(job, sorted(sides, key=lambda side: len(side.ranks)))

    @property
    def culprits(self) -> list[int]:
        """All but the largest side, or all in a tie."""
        tie = len(self.sides) < 2 or len(self.sides[-1].ranks) == len(self.sides[-2].ranks)
        return sorted(rank for side in (self.sides if tie else self.sides[:-1]) for rank in side.ranks)

    @property
    def odd(self) -> Side:
        return self.sides[0]

    @property
    def rest(self) -> Side:
        return self.sides[-1]

    @property
    def pairs(self) -> list[tuple[Side, Side]]:
        """The two sides in both orders, for reasons that may hold either way round."""
        return [(self.odd, self.rest), (self.rest, self.odd)]

    def source(self, frame: ev.Frame) -> str:
        return self.job.recording.sources.get(frame.file, "")

    def end_of(self, side: Side) -> str:
        if side.first.number not in self.job.recording.run.ranks:
            return "did not run this cell"
        return "finished the cell" if self.job.recording.run.cell else "finished"

    def doing(self, side: Side) -> str:
        if side.op is None:
            return self.end_of(side)
        return f"went on to {side.op.call.op}{f' ({side.purpose})' if side.purpose else ''}{describe.at(side.stack)}"


@dataclass(frozen=True)
class Reason:
    """Why the ranks of a split differ."""

    rule: str
    summary: str
    why: str
    hint: str
    telling: list[Place] = field(default_factory=list)
    culprits: list[int] | None = None
    """Where the evidence names them, whichever side is smaller."""
