"""The widget that a job displays as, whole or one tab alone, and the thread that keeps it up to date."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from distdebug.errors import UsageError
from distdebug.views.session import Session
from distdebug.widgets import tabs
from distdebug.widgets.fallback import Fallback, stage
from distdebug.widgets.summary import actions, code_spans, summary

_STATIC = Path(__file__).with_name("static")
_TICK = 0.5  # well under Jupyter's message limits
_HIDDEN_EVERY = 2.0
"""Seconds between updates of hidden tabs, which are kept fresh because a busy kernel cannot answer a click."""
# After an update that cost one unit of CPU, a part rests for this many. That keeps the sum under 5% of a core.
_REST_SHOWN, _REST_HIDDEN = 150, 700
_LONGEST_REST = 30.0
"""The longest rest of a visible part, so that one costly update, such as a long run's first, cannot freeze it."""
_TAKEN_FROM_RANKS = ("stacks", "placement")


@dataclass
class _Part:
    """When a tab was last computed, and from what."""

    due: float = 0.0
    query: Any = None
    version: Any = None


class Dashboard(anywidget.AnyWidget):
    _esm = _STATIC / "loader.js"
    _css = _STATIC / "style.css"
    _busy: ClassVar[set["Dashboard"]] = set()
    """The dashboards that follow a running job, which share one allowance of CPU."""

    modules = traitlets.Dict({path.name: path.read_text("utf-8") for path in _STATIC.glob("*.js")}).tag(sync=True)
    """The sources of the ES modules, which loader.js imports."""
    shown = traitlets.List().tag(sync=True)
    tab = traitlets.Unicode().tag(sync=True)
    queries = traitlets.Dict().tag(sync=True)
    """What the page wants each tab to show, such as a search or a stretch of time."""
    problem = traitlets.List().tag(sync=True)
    summary = traitlets.Dict().tag(sync=True)
    logs = traitlets.Dict().tag(sync=True)
    timeline = traitlets.Dict().tag(sync=True)
    collectives = traitlets.Dict().tag(sync=True)
    stacks = traitlets.Dict().tag(sync=True)
    fsdp = traitlets.Dict().tag(sync=True)
    placement = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session, buttons: Mapping[str, Callable[..., object]], only: str | None) -> None:
        """`buttons` holds what each button does, by its label. With `only`, just that tab is shown."""
        super().__init__(shown=[only] if only else list(tabs.TABS), tab=only or "logs")
        self._session = session
        self._buttons = buttons
        self._parts = {name: _Part() for name in ("summary", *self.shown)}
        self._fallback = Fallback(session, only)
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._updating = False
        self.observe(self.keep_updated, ["tab", "queries"])
        self.on_msg(self._on_click)

    def show(self) -> None:
        """Display the widget, and below it a static copy, which the widget's CSS hides while the widget lives."""
        if getattr(get_ipython(), "kernel", None) is None:  # IPython in a terminal
            print(self._fallback.text())
            return
        self._update(["summary", self.tab])
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({"text/plain": self.summary["title"], "application/vnd.jupyter.widget-view+json": view}, raw=True)
        self._update([name for name in self.shown if name == "timeline"])  # the copy blocks the kernel for a moment
        self._fallback.show()
        self._session.on_restart.append(self.keep_updated)
        self.keep_updated()

    def keep_updated(self, _change: object = None) -> None:
        """Wake the one thread that sets the traits, which have no lock. The thread ends when there can be no news."""
        with self._lock:
            self._wake.set()
            if not self._updating:
                self._updating = True
                threading.Thread(target=self._follow, name="distdebug dashboard", daemon=True).start()

    def _follow(self) -> None:
        while True:
            asked = self._wake.wait(_TICK)
            self._wake.clear()
            with self._session.read() as recording:
                closed, running = recording.closed or self.comm is None, self._session.verdict.status == "running"
            (self._busy.add if running and not closed else self._busy.discard)(self)
            if self.comm is not None:
                urgent = self._parts if closed else ("summary", self.tab) if asked or not running else ()
                self._update([n for n, part in self._parts.items() if n in urgent or part.due <= time.monotonic()])
                with self._reporting("saved copy"):
                    self._fallback.follow(running=running, closed=closed)
            with self._lock:
                if closed and not self._wake.is_set():
                    self._updating = False
                    return

    def _version(self, name: str) -> object:
        """Return a value that changes whenever the part may have changed."""
        if name == "logs":
            return [log.size() for log in self._session.logs()]
        if name == "stacks":
            return stage(self._session)
        with self._session.read() as recording:
            status = self._session.verdict.status
            return recording.version, status, name == "summary" and status == "running" and time.monotonic()

    def _update(self, names: list[str]) -> None:
        for name in names:
            began = time.thread_time()
            part, query, version = self._parts[name], self.queries.get(name, {}), self._version(name)
            if (part.query, part.version) == (query, version):
                continue
            # A click on Refresh asks the ranks once.
            asks = query if name not in _TAKEN_FROM_RANKS or query != part.query else {}
            with self._reporting(name):
                setattr(self, name, tabs.TABS.get(name, summary)(self._session, asks))
            cost = (time.thread_time() - began) * max(len(self._busy), 1)
            shown = name in ("summary", self.tab)
            rest = min(cost * _REST_SHOWN, _LONGEST_REST) if shown else max(cost * _REST_HIDDEN, _HIDDEN_EVERY)
            part.query, part.version, part.due = query, version, time.monotonic() + rest

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        """Show an error in one part on the page, so that it does not freeze the other parts."""
        try:
            yield
        except Exception as error:
            self.problem = code_spans(f"Could not update the {what}: {type(error).__name__}: {error}")

    def _on_click(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        self.problem = []
        try:
            if message["action"] in actions(self._session):
                self._buttons[message["action"]](**message.get("options", {}))
        except UsageError as error:
            self.problem = code_spans(str(error))
        self.keep_updated()
