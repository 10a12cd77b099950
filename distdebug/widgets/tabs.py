"""The data behind each tab. Each function takes the session and what the page has asked for, and gives JSON."""

from collections.abc import Callable
from dataclasses import asdict

from distdebug.recording.folder import COMMAND
from distdebug.recording.logs import label
from distdebug.recording.phase_totals import SUMMED
from distdebug.views import logs
from distdebug.views.collectives import Collectives
from distdebug.views.display import TableView, tables_of
from distdebug.views.placement import Placement
from distdebug.views.session import Session
from distdebug.views.timeline_data import PHASES
from distdebug.views.tracks import busy_only_waiting
from distdebug.widgets.mesh import mesh
from distdebug.widgets.stepper import stepper
from distdebug.widgets.summary import Data

_PAGE_ROWS = 300
_PAGE_CHARACTERS = 100_000


def log_page(session: Session, query: Data) -> Data:
    """Return the last rows of the logs of `ranks` (by default all), before the offsets in `end` if there are any."""
    every = session.logs()
    chosen = [log for log in every if not query.get("ranks") or log.rank in query["ranks"]]
    end = {log.rank: (query.get("end") or {}).get(str(log.rank), log.size()) for log in chosen}
    rows = _PAGE_ROWS
    while True:
        page = logs.page(chosen, rows, search=query.get("search", ""), end=end)
        if sum(len(row.text) for row in page.rows) <= _PAGE_CHARACTERS:
            break
        rows //= 2
    return {
        "rows": [[label(row.lines), sorted(row.lines), row.text] for row in page.rows],
        "end": {str(rank): offset for rank, offset in end.items()},
        "earlier": page.earlier and {str(rank): offset for rank, offset in page.earlier.items()},
        "empty": _no_lines(query),
        "has_command": every[-1].rank == COMMAND,
    }


def _no_lines(query: Data) -> str:
    """Say that a page is empty, and how much of the logs that speaks for."""
    what = "No line matches" if query.get("search") else "No output"
    whose = " in the chosen logs" if query.get("ranks") else ""
    return what + whose + (" up to here. Tick Follow to include later lines." if query.get("end") else " so far.")


def timeline_window(session: Session, query: Data) -> Data:
    with session.read() as recording:
        window = session.window(query.get("bounds"))
        in_summary = busy_only_waiting(recording) if session.verdict.status in ("running", "hung") else []
    # A loop's ranges have the same few texts, so each is sent once.
    distinct = dict.fromkeys((s.text, s.labels) for lane in window.lanes for s in lane)
    texts = {text: index for index, text in enumerate(distinct)}
    shares = window.shares if window.sampled else []
    return {
        **vars(window),
        "lanes": [[[s.kind, s.start, s.end, texts[s.text, s.labels], s.depth] for s in lane] for lane in window.lanes],
        "shares": [[[round(1000 * share) for share in slot] for slot in lane] for lane in shares],
        "texts": [{"tip": tip, "labels": labels} for tip, labels in texts],
        "notes": [note for note in window.notes if note not in in_summary],
        "summed": SUMMED,
        "tracks": [{**vars(track), "series": list(map(vars, track.series))} for track in window.tracks],
        "phases": PHASES,
    }


def collectives(session: Session, _query: Data) -> Data:
    return _tables(session.view(Collectives), "")


def _tables(view: TableView, caption: str) -> Data:
    tables = [asdict(table) for table in tables_of(view) if table.rows]
    return {"tables": tables, "text": caption if tables else str(view)}


def stacks(session: Session, query: Data) -> Data:
    """Return the stacks. Running ranks are read only when the user asks, because py-spy pauses them for a moment."""
    with session.read() as recording:
        unasked = session.verdict.status == "running" and not query.get("asked") and not recording.closed
    return {"text": "The ranks are running. Refresh takes their stacks." if unasked else str(session.stacks())}


def placement(session: Session, query: Data) -> Data:
    view = session.placement() if query.get("asked") else session.view(Placement.of)
    return _tables(view, "\n".join(view.problems[:8]))


TABS: dict[str, Callable[[Session, Data], Data]] = {
    "logs": log_page,
    "timeline": timeline_window,
    "collectives": collectives,
    "stacks": stacks,
    "fsdp": stepper,
    "placement": placement,
    "mesh": mesh,
}
