"""The widget that a job displays as: its ranks, its findings and its logs."""

from typing import TYPE_CHECKING

import traitlets

from distdebug.diagnose.findings import paragraphs
from distdebug.views import logs, status
from distdebug.widgets.live import LivePanel, source
from distdebug.words import spans

if TYPE_CHECKING:
    from distdebug.recorded import RecordedJob

_PAGE_ROWS = 300
_PAGE_CHARACTERS = 100_000
_SAVED_ROWS = 20


class Dashboard(LivePanel):
    _esm = source("dashboard.js")
    _css = source("dashboard.css")

    summary = traitlets.Dict().tag(sync=True)
    page = traitlets.Dict().tag(sync=True)
    query = traitlets.Dict({"ranks": [], "search": "", "end": None}).tag(sync=True)
    """Set by the page. No ranks means all of them; `end` gives log offsets, or None to follow."""

    def __init__(self, job: "RecordedJob") -> None:
        super().__init__(job)
        self._shown: object = None
        self.observe(self.keep_updated, "query")

    def _update(self) -> None:
        with self._job._view() as recording:
            report = self._job._brief(recording)
            self.summary = {
                "title": status.title(recording),
                "status": report.status,
                "ranks": [list(status.state_of(rank, recording)) for rank in recording.ranks],
                "findings": [[finding.severity, str(finding)] for finding in report.findings],
                "scene": report._scene,
                "notes": [*report.notes, *filter(None, [self._problem])],
                "actions": [label for label in self._job._actions() if label != "Until"],
            }
        self._update_page()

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

    def _as_text(self) -> str:
        tail = "\n".join(row.labelled() for row in logs.page(self._job._logs(), _SAVED_ROWS).rows)
        return paragraphs(repr(self._job), tail)
