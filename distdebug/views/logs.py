"""The ranks' logs merged in time order, with lines that several ranks printed shown once."""

import heapq
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from distdebug.recording.folder import COMMAND
from distdebug.recording.logs import Line, Log, label
from distdebug.views.display import Panel

_SAME_MOMENT = 5.0
"""Equal lines further apart than this many seconds are different events."""
_TAIL = 20
_MOST_LINES_READ = 3_000


@dataclass(eq=False)
class Row:
    text: str
    lines: dict[int, Line]

    @property
    def t(self) -> float:
        return max(line.t for line in self.lines.values())

    def labelled(self) -> str:
        return f"[{label(self.lines)}] {self.text}"


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    earlier: dict[int, int] | None
    """The offsets at which the page before this one ends, if there is one."""


class Logs(Panel):
    """The log panel, which is live in a notebook and shows the last lines as text."""

    _tab = "logs"

    def __init__(self, logs: list[Log]) -> None:
        self._logs = logs

    def _text(self) -> str:
        return "\n".join(row.labelled() for row in page(self._logs, _TAIL).rows)


def page(
    logs: Iterable[Log],
    size: int,
    *,
    search: str = "",
    start: Mapping[int, int] | None = None,
    end: Mapping[int, int] | None = None,
) -> Page:
    """Return the last `size` rows between two offsets of each log."""
    logs = list(logs)
    each = min(size, max(_MOST_LINES_READ // max(len(logs), 1), 20))
    ends = {log.rank: (end or {}).get(log.rank, log.size()) for log in logs}
    tails = [
        log.tail(each + 1, start=(start or {}).get(log.rank, 0), end=ends[log.rank], search=search) for log in logs
    ]
    rows = merge(tails)
    # Before the oldest line read from a long log, the other logs' lines would show without its own.
    oldest = {tail[0] for tail in tails if len(tail) > each}
    cuts = [index + 1 for index, row in enumerate(rows) if not oldest.isdisjoint(row.lines.values())]
    cut = min(max(len(rows) - size, 0, *cuts), max(len(rows) - 1, 0))
    for row in reversed(rows[cut:]):
        ends.update({rank: line.offset for rank, line in row.lines.items()})
    return Page(rows[cut:], ends if cut else None)


def merge(tails: list[list[Line]]) -> list[Row]:
    """Merge logs by time, keeping each rank's own order. A shared line is placed when the last rank printed it."""
    queues = _share(tails)
    rows: list[Row] = []
    arrived: dict[Row, set[int]] = {}
    ready: list[tuple[float, int, Row]] = []

    def arrive(rank: int) -> None:
        if queues[rank]:
            row = queues[rank][0]
            arrived.setdefault(row, set()).add(rank)
            if len(arrived[row]) == len(row.lines):
                heapq.heappush(ready, (row.t, rank, row))

    for rank in queues:
        arrive(rank)
    while arrived:
        if ready:
            row = heapq.heappop(ready)[2]
            here = arrived.pop(row)
        else:  # ranks printed shared lines in different orders, so one has to be shown twice
            whole = min(arrived, key=lambda row: row.t)
            here = arrived.pop(whole)
            row = Row(whole.text, {rank: whole.lines.pop(rank) for rank in here})
        rows.append(row)
        for rank in here:
            queues[rank].popleft()
            arrive(rank)
    return rows


def _share(tails: list[list[Line]]) -> dict[int, deque[Row]]:
    """Turn each rank's lines into rows, where the nth-last copy of a text is one row for all ranks."""
    shared: dict[tuple[str, int], Row] = {}
    queues: dict[int, deque[Row]] = {}
    for tail in filter(None, tails):
        queue = queues[tail[0].rank] = deque()
        copies: dict[str, int] = {}
        for line in reversed(tail):
            copies[line.text] = copies.get(line.text, 0) + 1
            row = shared.setdefault((line.text, copies[line.text]), Row(line.text, {}))
            first = next(iter(row.lines.values()), line)
            if abs(first.t - line.t) > _SAME_MOMENT or (first.rank == COMMAND) != (line.rank == COMMAND):
                row = Row(line.text, {})
            row.lines[line.rank] = line
            queue.appendleft(row)
    return queues
