"""The widget that a job displays as, whole or one tab alone, and the thread that keeps it up to date."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from distdebug.errors import UsageError
from distdebug.text.controls import all_visible
from distdebug.views.session import Session
from distdebug.widgets import tabs
from distdebug.widgets.fallback import Fallback, stage
from distdebug.widgets.summary import DESTRUCTIVE, actions, code_spans, summary, superseded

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
    answered = traitlets.Dict().tag(sync=True)
    """The queries that the tabs' data answers. They lag behind `queries` while the kernel is busy."""
    cells_ended = traitlets.Int().tag(sync=True)
    """A press comes with the count that the page had, which shows whether it had to wait for a cell."""
    static_copy = traitlets.Dict().tag(sync=True)
    """The output that a saved notebook keeps, for saving.js."""
    problem = traitlets.List().tag(sync=True)
    summary = traitlets.Dict().tag(sync=True)
    logs = traitlets.Dict().tag(sync=True)
    timeline = traitlets.Dict().tag(sync=True)
    collectives = traitlets.Dict().tag(sync=True)
    stacks = traitlets.Dict().tag(sync=True)
    fsdp = traitlets.Dict().tag(sync=True)
    placement = traitlets.Dict().tag(sync=True)
    mesh = traitlets.Dict().tag(sync=True)

    def __init__(
        self, session: Session, buttons: Mapping[str, Callable[..., object]], only: str | None, *, pinned: bool = False
    ) -> None:
        """`buttons` holds what each button does, by its label. With `only`, just that tab is shown.

        A `pinned` dashboard is a cell's own verdict: it stays with the current run when the ranks go on to another.
        """
        super().__init__(shown=[only] if only else list(tabs.TABS), tab=only or ("stacks" if pinned else "logs"))
        self._session = session
        self._buttons = buttons
        self._run = session.recording.run.run if pinned else None
        self._parts = {name: _Part() for name in ("summary", *self.shown)}
        self._fallback = Fallback(session, only, partial(setattr, self, "static_copy"), final=pinned)
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._updating = self._was_open = False
        self.observe(self.keep_updated, ["tab", "queries"])
        self.on_msg(self._on_click)

    def show(self) -> None:
        """Display the widget, and below it a static copy, which the widget's CSS hides while the widget lives."""
        if getattr(get_ipython(), "kernel", None) is None:  # IPython in a terminal
            print(self._fallback.text())
            return
        self._update(["summary", self.tab])
        self._update([name for name in self.shown if name == "timeline"])
        self._fallback.prepare()  # first, because the kernel could not hear the buttons while it draws
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({"text/plain": self.summary["title"], "application/vnd.jupyter.widget-view+json": view}, raw=True)
        self._fallback.show()
        get_ipython().events.register("post_run_cell", self._after_cell)
        self._session.on_restart.append(self.keep_updated)
        self.keep_updated()

    def _after_cell(self, _result: object) -> None:
        """Count the cell if the job was open at any time in it. Old dashboards must not slow every cell down."""
        if self._was_open:
            self.cells_ended += 1
        self._was_open = self._updating

    def keep_updated(self, _change: object = None) -> None:
        """Wake the one thread that sets the traits, which have no lock. The thread ends when there can be no news."""
        with self._lock:
            self._wake.set()
            if not self._updating:
                self._updating = self._was_open = True
                threading.Thread(target=self._follow, name="distdebug dashboard", daemon=True).start()

    def _follow(self) -> None:
        while True:
            asked = self._wake.wait(_TICK)
            self._wake.clear()
            with self._session.read() as recording:
                closed, running = recording.closed or self.comm is None, self._session.verdict.status == "running"
            if self._is_superseded():
                self.summary, self.problem, self._updating = superseded(self.summary), [], False
                self._busy.discard(self)
                return
            (self._busy.add if running and not closed else self._busy.discard)(self)
            if self.comm is not None:
                with self._reporting("saved copy"):
                    self._fallback.follow(running=running, closed=closed)
                urgent = self._parts if closed else ("summary", self.tab) if asked or not running else ()
                self._update([n for n, part in self._parts.items() if n in urgent or part.due <= time.monotonic()])
            with self._lock:
                if closed and not self._wake.is_set():
                    self._updating = False
                    return

    def _is_superseded(self) -> bool:
        return self._run not in (None, self._session.recording.run.run)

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
                data = tabs.TABS.get(name, summary)(self._session, asks)
                if name == "summary" and self._updating and data["status"] != "running":
                    # The copy goes first, so that a notebook that is saved on seeing a verdict has it.
                    with self._reporting("saved copy"):
                        self._fallback.follow(running=False, closed=False)
                if not self._is_superseded():
                    setattr(self, name, data if name == "logs" else all_visible(data))  # logs keep their colours
            self.answered = {**self.answered, name: query}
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

    def _on_click(self, _widget: object, press: dict[str, Any], _buffers: object) -> None:
        self.problem = []
        self.send({"stage": "begun"})
        try:
            self._obey(press)
        except UsageError as error:
            self.problem = code_spans(str(error))
        finally:
            self.send({"stage": "ended"})
            self.keep_updated()

    def _obey(self, press: dict[str, Any]) -> None:
        """Do what a button says, unless the press has waited so long that it would now mean something else."""
        action, again = press["action"], "Press it again if you still want it."
        waited = press["cells_ended"] != self.cells_ended
        if waited and action in DESTRUCTIVE:
            raise UsageError(f"{action} was pressed while a cell ran, and was not done. {again}")
        if waited and press["run"] != self._session.recording.run.run:
            raise UsageError(f"{action} was not done, because the ranks have run other code since. {again}")
        if action in actions(self._session):
            self._buttons[action](**press.get("options", {}))
