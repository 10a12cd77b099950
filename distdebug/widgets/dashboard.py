"""The widget that a job displays as, whole or one tab alone. It follows the job from a thread of its own."""

import base64
import threading
import time
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from distdebug.diagnose.findings import paragraphs
from distdebug.errors import UsageError
from distdebug.recording.logs import without_escapes
from distdebug.widgets import tabs

if TYPE_CHECKING:
    from distdebug.recorded import RecordedJob

_PARTS = ("shared", "summary", "logs", "timeline", "tables", "fsdp", "dashboard")
_TICK = 0.3  # well under Jupyter's message limits
_HIDDEN_EVERY = 2.0
"""Hidden tabs are kept fresh too, because a busy kernel cannot answer a click."""
# After an update that cost one unit of CPU, a part rests for this many. That keeps the sum under 5% of a core.
_REST_SHOWN, _REST_HIDDEN = 70, 500
_TAKEN_FROM_RANKS = ("stacks", "placement")


def _bundled(suffix: str) -> str:
    """A widget's module cannot import its siblings, so they are joined."""
    paths = (Path(__file__).with_name(part + suffix) for part in _PARTS)
    return "\n".join(path.read_text("utf-8") for path in paths if path.exists())


@dataclass
class _Part:
    """When a tab was last computed, and from what."""

    due: float = 0.0
    query: Any = None
    version: Any = None


class Dashboard(anywidget.AnyWidget):
    _esm = _bundled(".js")
    _css = _bundled(".css")

    shown = traitlets.List().tag(sync=True)
    tab = traitlets.Unicode().tag(sync=True)
    queries = traitlets.Dict().tag(sync=True)
    """Set by the page: what each tab should show."""
    problem = traitlets.Unicode().tag(sync=True)
    summary = traitlets.Dict().tag(sync=True)
    logs = traitlets.Dict().tag(sync=True)
    timeline = traitlets.Dict().tag(sync=True)
    collectives = traitlets.Dict().tag(sync=True)
    stacks = traitlets.Dict().tag(sync=True)
    fsdp = traitlets.Dict().tag(sync=True)
    placement = traitlets.Dict().tag(sync=True)

    def __init__(self, job: "RecordedJob", only: str | None = None) -> None:
        super().__init__(shown=[only] if only else list(tabs.TABS), tab=only or "logs")
        self._job = job
        self._only = only
        self._parts = {name: _Part() for name in ("summary", *self.shown, "static")}
        self._static: Any = None
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._updating = False
        self.observe(self.keep_updated, ["tab", "queries"])
        self.on_msg(self._on_click)

    def show(self) -> None:
        """Two outputs: the widget, and a static twin that its CSS hides. Without a kernel, the twin is what shows."""
        if getattr(get_ipython(), "kernel", None) is None:  # IPython in a terminal
            print(self._as_text())
            return
        self._update(["summary", self.tab])
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({"text/plain": self.summary["title"], "application/vnd.jupyter.widget-view+json": view}, raw=True)
        self._parts["static"].version = self._version("static")
        self._static = display(self._static_bundle(), raw=True, display_id=True)
        self._job._on_restart.append(self.keep_updated)
        self.keep_updated()

    def keep_updated(self, _change: object = None) -> None:
        """All updates come from one thread, because traits have no lock. It runs while there can be news."""
        with self._lock:
            self._wake.set()
            if not self._updating:
                self._updating = True
                threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            asked = self._wake.wait(_TICK)
            self._wake.clear()
            with self._job._view() as recording:
                closed = recording.closed or self.comm is None
            if self.comm is not None:
                stopped = self._job._verdict().status != "running"
                urgent = self._parts if closed else ("summary", self.tab) if asked or stopped else ()
                self._update([n for n, part in self._parts.items() if n in urgent or part.due <= time.monotonic()])
            with self._lock:
                if closed and not self._wake.is_set():
                    self._updating = False
                    return

    def _version(self, name: str) -> object:
        """Changes whenever a part may have."""
        if name == "logs":
            return [log.size() for log in self._job._logs()]
        with self._job._view() as recording:
            status = self._job._verdict().status
            if name in ("static", "stacks"):
                pauses = [rank.now.paused for rank in recording.ranks]
                return recording.run.run, status, status == "paused" and pauses, name == "stacks" and recording.closed
            return recording.version, status, name == "summary" and status == "running" and time.monotonic()

    def _update(self, names: list[str]) -> None:
        for name in names:
            part, query, version = self._parts[name], self.queries.get(name, {}), self._version(name)
            if (part.query, part.version) == (query, version) or (name == "static" and part.version == version):
                continue
            began = time.thread_time()
            if name == "static":
                self._static.update(self._static_bundle(), raw=True)
            else:
                # A click on Refresh asks the ranks once.
                asks = query if name not in _TAKEN_FROM_RANKS or query != part.query else {}
                setattr(self, name, (tabs.TABS.get(name) or tabs.summary)(self._job, asks))
            shown = name in ("summary", "static", self.tab)
            rest = (time.thread_time() - began) * (_REST_SHOWN if shown else _REST_HIDDEN)
            part.query, part.version = query, version
            part.due = time.monotonic() + (
                min(rest, 5) if name == "static" else rest if shown else max(rest, _HIDDEN_EVERY)
            )

    def _as_text(self) -> str:
        job = self._job
        if self._only is None:
            return paragraphs(repr(job), str(job.logs()))
        return str(getattr(job, self._only)())

    def _static_bundle(self) -> dict[str, Any]:
        text = self._as_text()
        bundle, picture = {"text/plain": text}, ""
        if self._only == "timeline" or (self._only is None and self._job._verdict().status != "running"):
            bundle["image/png"] = base64.b64encode(self._job.timeline()._png()).decode()
            picture = f'<img alt="The timeline of the ranks" src="data:image/png;base64,{bundle["image/png"]}">'
        classes = "dd-static tex2jax_ignore mathjax_ignore"
        return {
            **bundle,
            "text/html": f'<div class="{classes}"><pre>{escape(without_escapes(text))}</pre>{picture}</div>',
        }

    def _on_click(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        self.problem = ""
        try:
            if action := self._job._actions().get(message["action"]):
                action(**message.get("options", {}))
        except UsageError as error:
            self.problem = str(error)
        self.keep_updated()
