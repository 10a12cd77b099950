"""The ranks' collectives side by side."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.stacks import lines, off_shared_line
from distdebug.recording import signatures
from distdebug.recording.events import Stack
from distdebug.recording.issuers import purpose
from distdebug.recording.model import Recording
from distdebug.recording.ops import Channel, Op
from distdebug.text.words import capital, group_ranks, who
from distdebug.views.display import Table, TableView

_LONGEST_PERIOD = 64
_MOST_SLOTS = 2_000
_MOST_ROWS = 60
_MOST_COLUMNS = 6


@dataclass(frozen=True)
class Collective:
    """One rank's part in a collective, a send or a recv."""

    rank: int
    group: str
    members: tuple[int, ...]
    seq: int
    op: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    root: int | None
    reduce: str
    peer: int | None
    purpose: str
    start: float
    end: float | None
    """None if the op has not completed. For an op that is waited for in C++, when it was first seen complete."""
    stack: Stack


class Collectives(TableView):
    """Every op so far. The display has a table for each group, with repeats folded and the first divergence marked."""

    _empty = "No collectives were issued."

    def __init__(self, recording: Recording) -> None:
        channels = [channel for channel in recording.channels.values() if channel.slots]
        channels = [channel for channel in channels if _first(channel).call.op not in signatures.CREATIONS]
        self._by_rank = [(rank.ops, len(rank.ops)) for rank in recording.ranks]
        job = Analysis(recording)
        # A change of line counts as a divergence only in a job that went on to hang.
        parted = [*off_shared_line(job), *(op.slot for op in job.hung.values())] if job.hung else []
        suspects = {id(slot) for slot in parted}
        current = {op.group.id for rank in recording.ranks for op in rank.run.ops[-_MOST_SLOTS:]}
        shown = [channel for channel in channels if _first(channel).group.id in current] or channels
        self._tables = [_table(channel, suspects) for channel in shown]

    def _ops(self) -> Iterator[Op]:
        return (op for ops, n in self._by_rank for op in ops[:n] if op.call.op not in signatures.CREATIONS)

    def __iter__(self) -> Iterator[Collective]:
        for op in sorted(self._ops(), key=lambda op: op.start):
            c, group = op.call, op.group
            yield Collective(
                *(op.rank, group.name, group.members, op.seq, c.op, c.shapes, c.dtype),
                *(c.root, c.reduce, c.peer, purpose(c), op.start, op.end, op.stack),
            )

    def __len__(self) -> int:
        return sum(1 for _ in self._ops())


def _first(channel: Channel) -> Op:
    return next(iter(next(iter(channel.slots.values())).values()))


def _kind(op: Op | None) -> Hashable:
    if op is None:
        return None
    call = op.call
    return (
        call.op,
        call.shapes,
        call.dtype,
        call.root,
        call.reduce,
        purpose(call),
        op.key,
        lines(op),
        op.end is None,
    )


def _cell(op: Op | None) -> str:
    if op is None:
        return "not issued"
    state = "held by distdebug" if op.held else "unfinished" if op.end is None else ""
    details = filter(None, (describe.place(op.stack) if op.stack else "", purpose(op.call), op.key, state))
    signature = describe.signature(op, with_group=False)
    return f"{op.call.op} {signature}".strip() + "\n  " + "; ".join(details)


def _table(channel: Channel, suspects: set[int]) -> Table:
    first = _first(channel)
    title, ranks = capital(describe.group_name(first.group)), first.group.members
    if first.call.op in signatures.TRANSFERS:
        title += ", send and recv"
        ranks = tuple({first.rank, first.rank if first.call.peer is None else first.call.peer})
    numbers = sorted(islice(reversed(channel.slots), _MOST_SLOTS))
    title += f", from #{numbers[0]}" if len(numbers) < len(channel.slots) else ""
    slots = [channel.slots[number] for number in numbers]
    # Ranks with one history share a column.
    kinds: dict[Hashable, Hashable] = {}
    codes: dict[Hashable, int] = {}

    def code(op: Op | None) -> Hashable:
        key = op and (op.call_key, op.key, op.end is None)
        return kinds[key] if key in kinds else kinds.setdefault(key, codes.setdefault(_kind(op), len(codes)))

    sides = group_ranks({rank: tuple([code(slot.get(rank)) for slot in slots]) for rank in ranks})
    sides = sorted(sorted(sides, key=lambda side: len(side[0]))[:_MOST_COLUMNS])
    divergence = next((i for i, slot in enumerate(slots) if id(slot) in suspects or slot.mismatched), None)
    keys = [(index == divergence, *(history[index] for _, history in sides)) for index in range(len(slots))]
    rows: list[list[str]] = []
    marked = []
    for start, period, times in _repeats(keys):
        for index in range(start, start + period):
            if index == divergence:
                marked.append(len(rows))
            label = f"#{numbers[index]}" + ("\nfirst divergence" if index == divergence else "")
            rows.append([label, *(_cell(slots[index].get(side[0])) for side, _ in sides)])
        if times > 1:
            span = f"#{numbers[start + period]}-{numbers[start + period * times - 1]}"
            what = "that" if period == 1 else f"those {period}"
            rows.append([span, *[f"{what} again, {times - 1} more time{'s' * (times > 2)}"] * len(sides)])
    return Table(["", *(who(side) for side, _ in sides)], *_around(rows, marked), title)


def _around(rows: list[list[str]], marked: list[int]) -> tuple[list[list[str]], list[int]]:
    """Cut a long table down to its end, or to the part around its marked row."""
    end = min(len(rows), marked[0] + _MOST_ROWS // 2 if marked else len(rows))
    start = max(end - _MOST_ROWS, 0)
    blank = [""] * (len(rows[0]) - 2)
    before = [["…", f"{start} earlier rows", *blank]] if start else []
    after = [["…", f"{len(rows) - end} later rows", *blank]] if end < len(rows) else []
    return before + rows[start:end] + after, [index - start + len(before) for index in marked]


def _repeats(keys: list[tuple[Hashable, ...]]) -> Iterator[tuple[int, int, int]]:
    """Cut a sequence into (start, period, times), each the repetition that covers the most from its start."""
    codes: dict[Hashable, int] = {}
    items = [codes.setdefault(key, len(codes)) for key in keys]
    start = 0
    while start < len(items):
        best = (1, 1)
        for period in range(1, _LONGEST_PERIOD + 1):
            block, times = items[start : start + period], 1
            while items[start + times * period : start + (times + 1) * period] == block:
                times += 1
            if times > 1 and period * times > best[0] * best[1]:
                best = (period, times)
        yield start, *best
        start += best[0] * best[1]
