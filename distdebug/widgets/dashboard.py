"""The widget that a job displays as: its ranks, its findings and its logs."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from distdebug.diagnose.findings import paragraphs
from distdebug.errors import UsageError
from distdebug.views import logs, status
from distdebug.words import spans

if TYPE_CHECKING:
    from distdebug.recorded import RecordedJob

_HERE = Path(__file__).parent
_UPDATE_EVERY = 0.3  # well under Jupyter's message limits
_PAGE_ROWS = 300
_PAGE_CHARACTERS = 100_000
_SAVED_ROWS = 20


class Dashboard(anywidget.AnyWidget):
    _esm = _HERE / "dashboard.js"
    _css = _HERE / "dashboard.css"

    summary = traitlets.Dict().tag(sync=True)
    page = traitlets.Dict().tag(sync=True)
    query = traitlets.Dict({"ranks": [], "search": "", "end": None}).tag(sync=True)
    """Set by the page. No ranks means all of them; `end` gives log offsets, or None to follow."""

    def __init__(self, job: "RecordedJob") -> None:
        super().__init__()
        self._job = job
        self._shown: object = None
        self._problem = ""
        self._handle: Any = None
        self._saved: object = None
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._updating = False
        self.observe(lambda _: self.keep_updated(), "query")
        self.on_msg(self._on_click)
        self._update()

    def show(self) -> None:
        self._handle = display(self._bundle(), raw=True, display_id=True)
        self._job._on_restart.append(self.keep_updated)
        self.keep_updated()

    def keep_updated(self) -> None:
        """All updates come from one thread, because traits have no lock. It runs while there can be news."""
        with self._lock:
            self._wake.set()
            if not self._updating:
                self._updating = True
                threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            self._wake.wait(_UPDATE_EVERY)
            self._wake.clear()
            closed = self.comm is None or self._update()
            with self._lock:
                if closed and not self._wake.is_set():
                    self._updating = False
                    return

    def _update(self) -> bool:
        """Returns whether the job is closed."""
        with self._job._view() as recording:
            report, closed = self._job._brief(recording), recording.closed
            self.summary = {
                "title": status.title(recording),
                "status": report.status,
                "ranks": [list(status.state_of(rank, recording)) for rank in recording.ranks],
                "findings": [[finding.severity, str(finding)] for finding in report.findings],
                "scene": report._scene,
                "notes": [*report.notes, *filter(None, [self._problem])],
                "actions": list(self._job._actions()),
            }
        self._update_page()
        # The text beside the widget is what a saved notebook shows, so it is renewed when a run ends.
        if self._handle and report.status != "running" and self._saved != (report.status, report.findings):
            self._saved = (report.status, report.findings)
            self._handle.update(self._bundle(), raw=True)
        return closed

    def _update_page(self) -> None:
        query = self.query
        chosen = [log for log in self._job._logs() if not query["ranks"] or log.rank in query["ranks"]]
        end = {int(rank): offset for rank, offset in (query["end"] or {}).items()}
        end = {log.rank: end.get(log.rank, log.size()) for log in chosen}
        if self._shown == (query, end):
            return
        self._shown = (query, end)
        size = _PAGE_ROWS
        page = logs.page(chosen, size, search=query["search"], end=end)
        while sum(len(row.text) for row in page.rows) > _PAGE_CHARACTERS:
            size //= 2
            page = logs.page(chosen, size, search=query["search"], end=end)
        self.page = {
            "rows": [[spans(row.lines), sorted(row.lines), row.text] for row in page.rows],
            "end": {str(rank): offset for rank, offset in end.items()},
            "earlier": page.earlier and {str(rank): offset for rank, offset in page.earlier.items()},
        }

    def _bundle(self) -> dict[str, Any]:
        tail = "\n".join(row.labelled() for row in logs.page(self._job._logs(), _SAVED_ROWS).rows)
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        return {
            "text/plain": paragraphs(repr(self._job), tail),
            "application/vnd.jupyter.widget-view+json": view,
        }

    def _on_click(self, _widget: object, message: dict[str, str], _buffers: object) -> None:
        self._problem = ""
        try:
            if action := self._job._actions().get(message["action"]):
                action()
        except UsageError as error:
            self._problem = str(error)
        self.keep_updated()


def show(job: "RecordedJob") -> None:
    if getattr(get_ipython(), "kernel", None) is None:  # IPython in a terminal
        print(repr(job))
    else:
        Dashboard(job).show()
