"""The output of a `%%ranks` cell: what the ranks print and display, in order, with what they have in common once."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.display import clear_output, display

from distdebug.launcher.session import LiveSession
from distdebug.rank.protocol import Bundle, Cleared, Look, Shown
from distdebug.recording.logs import Log
from distdebug.text.controls import coloured
from distdebug.text.words import capital, group_ranks, paragraphs, who
from distdebug.views import logs

_ROWS = 200
_FLUSH_SECONDS = 2
_EARLIER = "… earlier lines: `%distdebug status` or distdebug.current().logs(rank)"
Output = tuple[Bundle, dict[str, Any]]
"""A bundle and its metadata."""


@dataclass
class _RankOutput:
    """One rank's part of the cell, since its last `clear_output`."""

    log: Log
    start: int
    shown: list[Shown] = field(default_factory=list)
    clear_at: int | None = None
    """The log's size at a `clear_output(wait=True)` that waits for the next output."""

    def add(self, news: Shown | Cleared) -> None:
        if isinstance(news, Cleared):
            self.clear_at = news.offset
            if not news.wait:
                self.clear()
            return
        if news.display_id:
            same = replace(news, update=False)
            self.shown = [
                replace(same, offset=it.offset) if it.display_id == news.display_id else it for it in self.shown
            ]
        if not news.update:
            self.clear()
            self.shown.append(news)

    def clear(self) -> None:
        if self.clear_at is not None:
            self.start, self.shown, self.clear_at = self.clear_at, [], None

    def lines_before(self, index: int, size: int) -> tuple[int, int]:
        """Return the stretch of the log that comes just before the rank's display of this index."""
        start = self.shown[index - 1].offset if 0 < index <= len(self.shown) else size if index else self.start
        return start, self.shown[index].offset if index < len(self.shown) else size


class CellOutput:
    """Shows the ranks' first displays together, then their second ones, and so on, with the printed lines between."""

    def __init__(self, session: LiveSession, heading: str = "") -> None:
        self._session = session
        self._heading = heading
        self._ranks = {log.rank: _RankOutput(log, log.size()) for log in session.logs()}
        self._texts: dict[tuple[tuple[int, int], ...], str] = {}
        self._sent: list[tuple[Any, Output]] = []

    def update(self, *, final: bool = False) -> None:
        for rank, worker in enumerate(self._session.workers.ranks):
            while worker.shown:
                self._ranks[rank].add(worker.shown.popleft())
        self._send([*_plain(self._heading), *self._outputs(), *([] if final else _plain(self._remarks()))])

    def _remarks(self) -> str:
        report = self._session.report(with_results=False, with_earlier=False)
        return paragraphs(*map(str, report.findings), *map(capital, report.notes))

    def _outputs(self) -> list[Output]:
        sizes = {rank: it.log.size() for rank, it in self._ranks.items()}
        for rank, it in self._ranks.items():
            if it.clear_at is not None and sizes[rank] > it.clear_at:
                it.clear()
        outputs, known, self._texts = [], self._texts, {}
        for index in range(max(len(it.shown) for it in self._ranks.values()) + 1):
            stretches = tuple(it.lines_before(index, sizes[rank]) for rank, it in self._ranks.items())
            text = self._texts[stretches] = known.get(stretches) or self._printed(stretches)
            outputs += _plain(text)
            outputs += _labelled({rank: it.shown[index] for rank, it in self._ranks.items() if index < len(it.shown)})
        return outputs

    def _printed(self, stretches: tuple[tuple[int, int], ...]) -> str:
        if all(start == end for start, end in stretches):
            return ""
        starts, ends = (dict(zip(self._ranks, offsets, strict=True)) for offsets in zip(*stretches, strict=True))
        page = logs.page([it.log for it in self._ranks.values()], _ROWS, start=starts, end=ends)
        return "\n".join([*([_EARLIER] if page.earlier else []), *(row.labelled() for row in page.rows)])

    def _send(self, outputs: list[Output]) -> None:
        if len(outputs) < len(self._sent):  # Jupyter can change an output, but not remove one
            clear_output(wait=bool(outputs))
            self._sent = []
        for index, (bundle, metadata) in enumerate(outputs):
            if index == len(self._sent):
                self._sent.append((display(bundle, metadata=metadata, raw=True, display_id=True), outputs[index]))
            elif (sent := self._sent[index])[1] != outputs[index]:
                sent[0].update(bundle, metadata=metadata, raw=True)
                self._sent[index] = (sent[0], outputs[index])


def show_late_displays(session: LiveSession) -> None:
    """Show what the ranks have displayed since their cell paused and returned."""
    if session.recording.closed:
        return
    session.workers.ask(Look(), range(session.nproc), _FLUSH_SECONDS)  # each answer comes after the rank's displays
    ranks = {log.rank: _RankOutput(log, 0) for log in session.logs()}
    for rank, worker in enumerate(session.workers.ranks):
        while worker.shown:
            ranks[rank].add(worker.shown.popleft())
    for index in range(max(len(it.shown) for it in ranks.values())):
        for bundle, metadata in _labelled({n: it.shown[index] for n, it in ranks.items() if index < len(it.shown)}):
            display(bundle, metadata=metadata, raw=True)


def _plain(text: str) -> list[Output]:
    return [({"text/plain": coloured(text)}, {})] if text else []


def _labelled(displays: dict[int, Shown]) -> list[Output]:
    outputs: list[Output] = []
    for ranks, shown in group_ranks(displays, lambda it: _appearance(it.bundle)):
        if set(shown.bundle) != {"text/plain"}:
            outputs += [*_plain(f"{who(ranks)}:"), (shown.bundle, shown.metadata)]
        elif text := str(shown.bundle["text/plain"]):
            outputs += _plain(f"{who(ranks)}:{chr(10) if chr(10) in text else ' '}{text}")
    return outputs


def _appearance(bundle: Bundle) -> str:
    """Return a key for grouping ranks. A rich object's repr is left out, because it often holds an address."""
    return json.dumps({mime: data for mime, data in bundle.items() if mime != "text/plain"} or bundle, sort_keys=True)
