"""What every panel of a job shares: it follows the job, runs its buttons, and leaves text in a saved notebook."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
from IPython import get_ipython
from IPython.display import display

from distdebug.errors import UsageError

if TYPE_CHECKING:
    from distdebug.recorded import RecordedJob

_HERE = Path(__file__).parent
_UPDATE_EVERY = 0.3  # well under Jupyter's message limits


def source(name: str) -> str:
    """A panel's JS or CSS, after the part that all panels share. A widget's module cannot import a sibling."""
    return "\n".join((_HERE / file).read_text("utf-8") for file in (f"shared{Path(name).suffix}", name))


class LivePanel(anywidget.AnyWidget):
    """Subclasses give `_update` and `_as_text`."""

    def __init__(self, job: "RecordedJob") -> None:
        super().__init__()
        self._job = job
        self._problem = ""
        self._handle: Any = None
        self._saved: object = None
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._updating = False
        self.on_msg(self._on_click)

    def _update(self) -> None:
        raise NotImplementedError

    def _as_text(self) -> str:
        raise NotImplementedError

    def show(self) -> None:
        if getattr(get_ipython(), "kernel", None) is None:  # IPython in a terminal
            print(self._as_text())
            return
        self._update()
        self._saved = self._milestone()
        self._handle = display(self._bundle(), raw=True, display_id=True)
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
            self._wake.wait(_UPDATE_EVERY)
            self._wake.clear()
            with self._job._view() as recording:
                closed = recording.closed or self.comm is None
            if self.comm is not None:
                self._update()
                self._save()
            with self._lock:
                if closed and not self._wake.is_set():
                    self._updating = False
                    return

    def _milestone(self) -> object:
        with self._job._view():
            verdict = self._job._verdict()
        return None if verdict.status in ("running", "paused") else verdict

    def _save(self) -> None:
        """The text beside the widget is what a saved notebook shows, so it is renewed when a run ends."""
        if (milestone := self._milestone()) not in (None, self._saved):
            self._saved = milestone
            self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        return {"text/plain": self._as_text(), "application/vnd.jupyter.widget-view+json": view}

    def _on_click(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        self._problem = ""
        try:
            if action := self._job._actions().get(message["action"]):
                action(**message.get("options", {}))
        except UsageError as error:
            self._problem = str(error)
        self.keep_updated()
