"""FSDP's state machine on every rank: now, or after any number of transitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from distdebug.diagnose.findings import Finding
from distdebug.diagnose.fsdp import Parting, earlier_transitions, parting
from distdebug.errors import UsageError
from distdebug.recording import events as ev
from distdebug.recording.fsdp import StateChange
from distdebug.recording.issuers import purpose
from distdebug.recording.model import Recording
from distdebug.text.words import capital, group_ranks, listing, paragraphs, size, unit_name, who
from distdebug.views.display import Panel, Table

# The states of a healthy step, in order, under each library's own names.
CYCLES = {
    "FSDP2": ("IDLE", "FORWARD", "PRE_BACKWARD", "POST_BACKWARD"),
    "FSDP1": ("IDLE", "FORWARD", "BACKWARD_PRE", "BACKWARD_POST"),
    "fairscale": ("IDLE", "FORWARD", "BACKWARD_PRE", "BACKWARD_POST"),
}
_OTHER_STATES = ("UNSHARDED", "FORWARD_BACKWARD", "SUMMON_FULL_PARAMS")


@dataclass(frozen=True)
class Transition:
    rank: int
    model: str
    unit: str
    before: str
    after: str
    time: float
    sharded: bool
    bytes: int
    """The size of the parameters that the unit holds afterwards: its shard, plus the full ones if it is unsharded."""
    collectives: tuple[str, ...]
    """What FSDP issued between this transition and the next, such as "FSDP all-gather of layers.1"."""
    prefetched: tuple[str, ...]
    recomputed: tuple[str, ...]
    """The units that were prefetched, and those that checkpointing ran again, in the same time."""


@dataclass(frozen=True)
class Cell:
    state: str = "IDLE"
    unsharded: bool = False
    bytes: int = 0
    changed: bool = False
    prefetched: bool = False
    skipped: bool = False
    """Whether the rank passed over this unit, where its peers ran it."""


@dataclass(frozen=True)
class Grid:
    """The state of every unit on every rank at one point of the history."""

    units: list[ev.Unit]
    cells: list[list[Cell | None]]
    """The cells by unit and then by rank, with None where a rank does not have the unit."""
    sentences: list[str]
    latest: StateChange | None

    @property
    def totals(self) -> list[int]:
        """The bytes of parameters that each rank holds."""
        return [sum(cell.bytes for cell in column if cell) for column in zip(*self.cells, strict=True)]


class History(NamedTuple):
    """One rank's transitions. The list belongs to the recording and goes on growing, so `length` fixes the end."""

    changes: list[StateChange]
    length: int
    units: dict[int, ev.Unit]
    start: int
    """Where the latest run begins."""
    lag: int
    """How many fewer transitions than some other rank this one made in earlier runs."""

    def made_by(self, number: int | None) -> int:
        """Return how many transitions the rank had made at the one with this number, or has made by now."""
        if number is None:
            return self.length
        return number if number <= self.start else min(max(number - self.lag, self.start), self.length)


class Fsdp(Panel):
    """The FSDP panel, which in a notebook is a stepper. `transitions` has every rank's history."""

    _tab = "fsdp"

    def __init__(self, recording: Recording, findings: Sequence[Finding] = ()) -> None:
        self._ranks = histories(recording)
        self._parting = parting_of(recording)
        self._error = next((finding for finding in findings if finding.severity == "error"), None)

    @property
    def transitions(self) -> list[Transition]:
        found = []
        for rank, (moments, length, units, *_) in enumerate(self._ranks):
            unsharded: set[int] = set()
            for moment in moments[:length]:
                for action in moment.actions:
                    unsharded |= {action.unit} if action.what == "gather" else set()
                    unsharded -= {action.unit} if action.what == "free" else set()
                unit, whole = moment.unit, moment.unit.id in unsharded
                did = {what: tuple(units[a.unit].path for a in moment.actions if a.what == what) for what in _ASIDES}
                found.append(
                    Transition(
                        *(rank, unit.model, unit.path, moment.before, moment.after, moment.t),
                        *(not whole, _bytes(unit, whole), tuple(purpose(call) for call in moment.calls)),
                        *(did["prefetch"], did["recompute"]),
                    )
                )
        return sorted(found, key=lambda transition: transition.time)

    def _text(self) -> str:
        frame = grid(self._ranks, self._parting)
        if not frame.units:
            return "No FSDP unit has run yet."
        return paragraphs("\n".join(frame.sentences), _table(frame).text(), str(self._error or self._parting or ""))


def _table(frame: Grid) -> Table:
    """Lay a grid out with a column for each group of ranks that are alike, and a row for each stretch of like units."""
    looks = [tuple(cell and (_word(cell), cell.bytes) for cell in column) for column in zip(*frame.cells, strict=True)]
    sides = [ranks for ranks, _ in group_ranks(dict(enumerate(looks)))]
    shown = ([row[ranks[0]] for ranks in sides] for row in frame.cells)
    rows: list[list[str]] = []
    marked: list[int] = []
    for cells, run in groupby(zip(labels(frame.units), shown, strict=True), key=lambda line: line[1]):
        names = [name for name, _ in run]
        marked += [len(rows)] * any(cell and (cell.changed or cell.skipped) for cell in cells)
        held = [size(cell.bytes) + " each" * (len(names) > 1) if cell else "" for cell in cells]
        rows.append([" to ".join(dict.fromkeys((names[0], names[-1])))])
        rows[-1] += (text for pair in zip(map(_word, cells), held, strict=True) for text in pair)
    rows.append(["in all", *(text for ranks in sides for text in ("", size(frame.totals[ranks[0]])))])
    header = [f"{frame.units[0].library} unit", *(text for ranks in sides for text in (who(ranks), "holds"))]
    return Table(header, rows, marked)


def histories(recording: Recording) -> list[History]:
    earlier = earlier_transitions(recording.ranks)
    return [
        History(fsdp.changes, len(fsdp.changes), dict(fsdp.units), start, earlier - start)
        for fsdp, start in ((rank.fsdp, rank.run.first_change) for rank in recording.ranks)
    ]


def parting_of(recording: Recording) -> Parting | None:
    """Return where the ranks part, unless they are meant to, as the stages of a pipeline with their own units are."""
    paths = {frozenset(unit.path for unit in rank.fsdp.units.values()) for rank in recording.ranks}
    return parting(recording.ranks, stopped=False) if len(paths) == 1 else None


def grid(histories: list[History], parted: Parting | None, position: int | None = None) -> Grid:
    """Return the units' states after the transition with this number, or as they are now."""
    columns, sentences, latest = [], {}, None
    units: dict[tuple[str, str], ev.Unit] = {}
    skip = parted.skip if parted and (position is None or position >= parted.number) else None
    for rank, history in enumerate(histories):
        moments, known, end = history.changes, history.units, history.made_by(position)
        cells = _cells(moments, end, known)
        columns.append({(unit.model, unit.path): cells[unit.id] for unit in known.values()})
        if skip and rank in skip.ranks and (key := (skip.unit.model, skip.unit.path)) in columns[-1]:
            columns[-1][key] = replace(columns[-1][key], skipped=True)
        units.update({(unit.model, unit.path): unit for unit in known.values()})
        if end:
            latest = latest or moments[end - 1]
            sentences[rank] = _sentence(moments[max(end - 2, 0) : end], cells[moments[end - 1].unit.id], known)
    sides = group_ranks(sentences)
    alike = len(sides) == 1 and len(sentences) == len(columns)
    told = [text if alike else f"{capital(who(ranks))}: {text}" for ranks, text in sides]
    rows = [[column.get(key) for column in columns] for key in units]
    return Grid(list(units.values()), rows, told or ["No unit has changed state yet."], latest)


def check_goal(recording: Recording, unit: str | None, state: str | None) -> None:
    """Refuse a misspelt goal for `until`, which would never be reached and let the job run to its end."""
    units = [each for rank in recording.ranks for each in rank.fsdp.units.values()]
    paths = list(dict.fromkeys(each.path for each in units))
    if unit is not None and paths and unit not in (*paths, *labels(units)):
        raise UsageError(f"There is no FSDP unit {unit!r}: the units are {listing(paths)}.")
    libraries = {each.library for each in units} or CYCLES
    states = sorted({*_OTHER_STATES, *(each for library in libraries for each in CYCLES[library])})
    if state is not None and state not in states:
        raise UsageError(f"There is no state {state!r}: the states are {', '.join(states)}.")


def labels(units: list[ev.Unit]) -> list[str]:
    several = len({unit.model for unit in units}) > 1
    return [f"{unit.model}: {unit.path}" if several else unit.path for unit in units]


def _word(cell: Cell | None) -> str:
    return "" if cell is None else cell.state + ", unsharded" * cell.unsharded + ", skipped" * cell.skipped


def _bytes(unit: ev.Unit, unsharded: bool) -> int:
    return unit.shard_bytes + unit.full_bytes * (unsharded and unit.full_bytes > unit.shard_bytes)


def _cells(moments: list[StateChange], end: int, units: dict[int, ev.Unit]) -> dict[int, Cell]:
    """Find each unit's state after `end` transitions. Only the last few are read, so a long history costs nothing."""
    states: dict[int, str] = {}
    unsharded: dict[int, bool] = {}
    prefetched: dict[int, bool] = {}
    for index in range(end - 1, max(end - 1 - 50 * len(units), -1), -1):
        states.setdefault(moments[index].unit.id, moments[index].after)
        for action in reversed(moments[index].actions):
            if action.what in ("gather", "free"):
                unsharded.setdefault(action.unit, action.what == "gather")
            if action.what in ("prefetch", "free"):
                prefetched.setdefault(action.unit, action.what == "prefetch")
    last = moments[end - 1].unit.id if end else None
    cells = {}
    for id, unit in units.items():
        whole = unsharded.get(id, False)
        cells[id] = Cell(states.get(id, "IDLE"), whole, _bytes(unit, whole), id == last, prefetched.get(id, False))
    return cells


_ASIDES = {"prefetch": "FSDP prefetched {}", "recompute": "activation checkpointing recomputed the forward of {}"}


def _asides(moment: StateChange, units: dict[int, ev.Unit]) -> tuple[list[str], list[str]]:
    """Describe the prefetches and recomputations before and after the unit's own gather, where a step pauses."""
    told: tuple[list[str], list[str]] = ([], [])
    gathered = False
    for action in moment.actions:
        gathered |= (action.what, action.unit) == ("gather", moment.unit.id) and action.t > moment.t
        if action.what in _ASIDES:
            told[gathered].append(_ASIDES[action.what].format(unit_name(units[action.unit].path)))
    return told


def _sentence(last_two: list[StateChange], cell: Cell, units: dict[int, ev.Unit]) -> str:
    moment = last_two[-1]
    before = _asides(last_two[0], units)[1] if len(last_two) == 2 else []
    after = _asides(moment, units)[0]
    name = unit_name(moment.unit.path)
    text = f"{name if name == moment.unit.path else capital(name)} {_what_happened(moment, cell)}."
    text += f" Just before, {' and '.join(before)}." if before else ""
    return text + (f" Then {' and '.join(after)}." if after else "")


def _what_happened(moment: StateChange, cell: Cell) -> str:
    unit, after = moment.unit, moment.after
    did = {action.what for action in moment.actions if action.unit == unit.id}
    issued = {call.op for call in moment.calls if call.unit == unit.path}
    full = f"its full {size(unit.full_bytes)} of parameters"
    if moment.cut_short:
        phase = "backward" if "BACKWARD" in moment.before and "FORWARD" not in moment.before else "forward"
        return f"was stopped in the middle of its {phase}, and set back to IDLE"
    if not unit.full_bytes:
        return f"has no parameters of its own, and went from {moment.before} to {after}"
    if after == "IDLE":
        done = (
            "finished its forward"
            if moment.before == "FORWARD"
            else "is done with this step"
            if "POST" in moment.before
            else "is idle again"
        )
        if cell.unsharded:
            return f"{done}, and keeps {full} for now"
        return f"{done}, and freed all but its {size(unit.shard_bytes)} shard" if "free" in did else done
    if "POST" in after:
        if "reduce_scatter" in issued or "all_reduce" in issued:
            return "reduced its gradients across the ranks, each of which keeps its own shard of them"
        return "is past its backward, and has reduced no gradients at this point"
    goal = "backward" if "BACKWARD" in after else "summon_full_params" if "SUMMON" in after else "forward"
    goal = "recomputation" if moment.recomputing else goal
    if "all_gather" in issued:
        return f"{'gathered' if cell.unsharded else 'is gathering'} {full} for {goal}"
    if not cell.unsharded:
        return f"began {goal}"
    return f"began {goal} with {full}, {'prefetched earlier' if cell.prefetched else 'which it had kept'}"
