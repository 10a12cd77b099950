"""The data behind each tab. Each function takes the job and what the page has asked for, and gives JSON."""

from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any

from distdebug.diagnose.findings import Finding
from distdebug.text.words import size, spans
from distdebug.views import logs, status, timeline
from distdebug.views.collectives import Collectives
from distdebug.views.display import TableView, tables_of
from distdebug.views.fsdp import CYCLES, Fsdp, grid, histories, labels
from distdebug.views.placement import Placement
from distdebug.views.report import blocked_by_pauses, preface
from distdebug.views.session import Session
from distdebug.views.timeline_data import PHASES

Data = dict[str, Any]

_PAGE_ROWS = 300
_PAGE_CHARACTERS = 100_000
_EVIDENCE = {"crash": "logs", "device": "placement", "stuck": "stacks", "slow": "timeline", "silent": "timeline"}


def summary(session: Session, _query: Data) -> Data:
    with session.read() as recording:
        report = session.report(with_results=False)
        states = {rank.number: status.state_of(rank, recording) for rank in recording.ranks}
        return {
            "title": status.title(recording),
            "status": report.status,
            "ranks": [[*states[rank.number], status.progress_of(rank)] for rank in recording.ranks],
            "blamed": timeline.blamed(recording, report.findings),
            "findings": [[each.severity, str(each), _evidence(each), each.ranks] for each in report.findings],
            "scene": preface(recording, report.status),
            "notes": report.notes,
            "actions": [label for label in actions(session) if label != "Until"],
        }


def actions(session: Session) -> list[str]:
    """Return the labels of the buttons that apply to the job as it is now."""
    if not session.live:
        return []
    steps = ["Step", "Until", "Next line", "Resume"] if session.verdict.status == "paused" else []
    return ["Restart"] if session.recording.closed else [*steps, "Interrupt", "Restart", "Close"]


def _evidence(finding: Finding) -> str:
    in_fsdp = finding.rule in ("fsdp-state", "sharded-parameter", "skipped-layer")
    return "fsdp" if in_fsdp else _EVIDENCE.get(finding.family, "collectives")


def log_page(session: Session, query: Data) -> Data:
    """No `ranks` means all of them. `end` gives the logs' offsets, or nothing to follow them."""
    chosen = [log for log in session.logs() if not query.get("ranks") or log.rank in query["ranks"]]
    end = {log.rank: (query.get("end") or {}).get(str(log.rank), log.size()) for log in chosen}
    rows = _PAGE_ROWS
    while True:
        page = logs.page(chosen, rows, search=query.get("search", ""), end=end)
        if sum(len(row.text) for row in page.rows) <= _PAGE_CHARACTERS:
            break
        rows //= 2
    return {
        "rows": [[spans(row.lines), sorted(row.lines), row.text] for row in page.rows],
        "end": {str(rank): offset for rank, offset in end.items()},
        "earlier": page.earlier and {str(rank): offset for rank, offset in page.earlier.items()},
    }


def timeline_window(session: Session, query: Data) -> Data:
    window = session.window(query.get("bounds"))
    # A loop's ranges have the same few texts, so each is sent once.
    texts = {text: n for n, text in enumerate(dict.fromkeys(s.text for lane in window.lanes for s in lane))}
    shares = window.shares if window.sampled else []
    return {
        **vars(window),
        "lanes": [[[s.kind, s.start, s.end, texts[s.text], s.depth] for s in lane] for lane in window.lanes],
        "shares": [[[round(1000 * share) for share in slot] for slot in lane] for lane in shares],
        "texts": list(texts),
        "tracks": [{**vars(track), "series": list(map(vars, track.series))} for track in window.tracks],
        "phases": PHASES,
    }


def collectives(session: Session, _query: Data) -> Data:
    view = session.view(Collectives)
    return _tables(view, "")


def _tables(view: TableView, caption: str) -> Data:
    tables = [asdict(table) for table in tables_of(view) if table.rows]
    return {"tables": tables, "text": caption if tables else str(view)}


def stacks(session: Session, query: Data) -> Data:
    """py-spy pauses a rank for a moment, so running ranks are read only when the user asks."""
    with session.read() as recording:
        unasked = session.verdict.status == "running" and not query.get("asked") and not recording.closed
    return {"text": "The ranks are running. Refresh takes their stacks." if unasked else str(session.stacks())}


def placement(session: Session, query: Data) -> Data:
    view = session.placement() if query.get("asked") else session.view(Placement.of)
    return _tables(view, "\n".join(view.problems[:8]))


def fsdp(session: Session, query: Data) -> Data:
    """`position` is how many transitions into the history, or nothing for the present."""
    with session.read() as recording:
        ranks, state = histories(recording), session.verdict.status
        frame = grid(ranks, query.get("position"))
        notes = blocked_by_pauses(recording) if state == "paused" else []
    units = []
    for unit, label, row in zip(frame.units, labels(frame.units), frame.cells, strict=True):
        held = max(cell.bytes for cell in row if cell)
        share = held / (unit.shard_bytes + unit.full_bytes or 1)
        cells = [cell and astuple(cell) for cell in row]
        units.append({"path": unit.path, "label": label, "held": size(held), "share": share, "cells": cells})
    return {
        "status": state,
        "length": max(history.length for history in ranks),
        "sentences": [*frame.sentences, *notes] if units else [str(session.view(Fsdp))],
        "cycle": CYCLES[frame.units[0].library] if units else (),
        "latest": frame.latest and [frame.latest.unit.path, frame.latest.before, frame.latest.after],
        "ranks": session.nproc,
        "units": units,
    }


TABS: dict[str, Callable[[Session, Data], Data]] = {
    "logs": log_page,
    "timeline": timeline_window,
    "collectives": collectives,
    "stacks": stacks,
    "fsdp": fsdp,
    "placement": placement,
}
