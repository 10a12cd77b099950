"""Compares the ranks' FSDP histories: where they part, and whether some ranks skipped a unit there."""

from dataclasses import dataclass
from itertools import takewhile, zip_longest

from distdebug.diagnose.stacks import fork
from distdebug.recording import events as ev
from distdebug.recording.fsdp import StateChange, begins_forward
from distdebug.recording.ranks import Rank
from distdebug.text.words import capital, columns, count, group_ranks, unit_name, who


@dataclass(frozen=True)
class Branch:
    """Ranks that made the same transition at a parting. The histories are those of the first of them, in this run."""

    ranks: list[int]
    first: Rank
    before: list[StateChange]
    after: list[StateChange]
    """It begins with the transition at the parting, unless the ranks made no more."""

    @property
    def entered(self) -> ev.Unit | None:
        """The inner unit whose forward the ranks began at the parting, if they began one."""
        units = _forwards(self.after[:1])
        return units[0] if units and units[0].path != ev.ROOT_UNIT else None

    @property
    def stack(self) -> ev.Stack:
        """Where the ranks were at the parting, if that is known."""
        sites = [call.site for change in self.after[:1] for call in change.calls]
        sites += [self.first.run.paused.site] if self.first.run.paused and len(self.after) == 1 else []
        return self.first.sites[sites[0]] if sites else ()


@dataclass(frozen=True)
class Skip:
    unit: ev.Unit
    ranks: list[int]
    runners: list[int]
    """The ranks that did run the unit."""
    is_one_sided: bool
    """False if the runners, in turn, may be leaving out the unit that the others went on to."""

    def __str__(self) -> str:
        return f"{who(self.ranks)} skipped {unit_name(self.unit.path)}, which {who(self.runners)} ran"


@dataclass(frozen=True)
class Parting:
    number: int
    """The transition's number in the whole history, which is the one that the slider shows."""
    branches: list[Branch]
    """Smallest first."""
    skip: Skip | None
    dropped: int
    """How many earlier transitions a long run has dropped, which the slider does not count."""

    @property
    def difference(self) -> str:
        kept = f" (number {self.number} of those that are kept)" * bool(self.dropped)
        return f"FSDP's units first differ at transition {self.dropped + self.number}{kept}"

    @property
    def headline(self) -> str:
        return f"{capital(str(self.skip))}. {self.difference}" if self.skip else self.difference

    def table(self) -> str:
        rows = [[who(branch.ranks), _text(branch.after[0] if branch.after else None), ""] for branch in self.branches]
        if not all(branch.after for branch in self.branches):
            unit = next(branch.after[0].unit.path for branch in self.branches if branch.after)
            for row, branch in zip(rows, self.branches, strict=True):
                kept = sum(each.path == unit for each in _forwards([*branch.before, *branch.after]))
                visits = branch.first.run.dropped_forwards[unit] + kept
                row[2] = f"({count(visits, 'forward')} of {unit_name(unit)} in all)"
        return columns(rows)

    def __str__(self) -> str:
        return f"{self.headline}:\n{self.table()}"


def parting(ranks: list[Rank], *, stopped: bool) -> Parting | None:
    """Find where the ranks' units first did different things in this run.

    Unless the ranks have `stopped` for good, one that has made fewer transitions is only behind.
    """
    if len(dropped := {rank.run.dropped_transitions for rank in ranks}) > 1:
        return None  # what is left of their histories does not begin at the same transition
    histories = {rank.number: rank.fsdp.changes[rank.run.first_change :] for rank in ranks}
    rows = zip_longest(*histories.values()) if stopped else zip(*histories.values(), strict=False)
    for index, row in enumerate(rows):
        if len({change and (change.unit.path, change.before, change.after) for change in row}) > 1:
            by_number = {rank.number: rank for rank in ranks}
            sides = (members for members, _ in group_ranks(dict(zip(histories, row, strict=True)), _text))
            branches = [
                Branch(it, by_number[it[0]], histories[it[0]][:index], histories[it[0]][index:])
                for it in sorted(sides, key=len)
            ]
            odd, rest = branches[0], branches[-1]
            number = earlier_transitions(ranks) + index + 1
            return Parting(number, branches, _skip(odd, rest) or _skip(rest, odd), dropped.pop())
    return None


def earlier_transitions(ranks: list[Rank]) -> int:
    """Return the number after which this run's transitions are counted, on every rank."""
    return max(rank.run.first_change for rank in ranks)


def first_difference(ranks: list[Rank]) -> str:
    """Show where the FSDP histories of ranks that have stopped for good part. Empty if they never do."""
    found = parting(ranks, stopped=True)
    return f"{found.difference}:\n{found.table()}" if found else ""


def _text(change: StateChange | None) -> str:
    return f"{unit_name(change.unit.path)}: {change.before} → {change.after}" if change else "no more transitions"


def _forwards(changes: list[StateChange]) -> list[ev.Unit]:
    return [it.unit for it in changes if begins_forward(it)]


def _is_within_forward(change: StateChange) -> bool:
    return change.unit.path != ev.ROOT_UNIT and {change.before, change.after} <= {"IDLE", "FORWARD", "FORWARD_BACKWARD"}


def _in_this_forward(changes: list[StateChange]) -> list[str]:
    """Return the units that are begun before the model's forward ends. It works on a reversed history too."""
    return [unit.path for unit in _forwards(list(takewhile(_is_within_forward, changes)))]


def _skip(skipper: Branch, runner: Branch) -> Skip | None:
    unit, instead = runner.entered, skipper.entered
    has_unit = unit and any(it.path == unit.path for it in skipper.first.fsdp.units.values())
    if not (unit and has_unit and skipper.after):
        return None
    # A unit that has run in this forward was called again, and one that is still to come was only called late.
    if unit.path in (*_in_this_forward(skipper.before[::-1]), *_in_this_forward(skipper.after)):
        return None
    if instead is None or instead.path in _in_this_forward(runner.after):
        return Skip(unit, skipper.ranks, runner.ranks, is_one_sided=True)
    # Both went into a unit. Whoever is in the later one has passed over the earlier.
    earlier = [each.path for each in _forwards(runner.first.fsdp.changes[: -len(runner.after)])]
    if unit.path in earlier and instead.path in earlier:
        comes_first, is_one_sided = earlier.index(unit.path) < earlier.index(instead.path), True
    else:
        defined = [each.path for each in runner.first.fsdp.units.values()]
        ours, theirs = fork(runner.stack, skipper.stack)
        is_below = bool(ours and theirs and ours[0].function == theirs.function and ours[0].line > theirs.line)
        comes_first = instead.path in defined[defined.index(unit.path) :] and not is_below
        is_one_sided = bool(runner.stack and skipper.stack and not ours)  # one line calls both, as in a loop
    return Skip(unit, skipper.ranks, runner.ranks, is_one_sided) if comes_first else None
