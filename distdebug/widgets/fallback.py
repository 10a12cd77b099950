"""A static copy of the dashboard, as text and a picture, which a saved notebook shows once the kernel is gone."""

import threading
import time
from html import escape
from typing import Any

from IPython import get_ipython
from IPython.display import display

from distdebug.recording.logs import without_escapes
from distdebug.text.words import paragraphs
from distdebug.views.fsdp import Fsdp
from distdebug.views.logs import Logs
from distdebug.views.session import Session
from distdebug.views.timeline import Timeline

# Seconds between drawings, since a picture is costly and nobody looks at it while the widget lives.
_AFTER_A_STOP, _TEXT_EVERY, _PICTURE_EVERY = 2.0, 10.0, 120.0
# Without a kernel, JupyterLab shows an error in the widget's place, just above.
_STYLE = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .dd-static):not(:has(.distdebug)) {display: none}"
    ".dd-static pre {white-space: pre-wrap; word-break: normal} .dd-static img {max-width: 100%}"
)


def stage(session: Session) -> tuple[object, ...]:
    """Return a value that changes when the job starts, stops, pauses or is closed."""
    with session.read() as recording:
        status = session.verdict.status
        pauses = [rank.run.paused for rank in recording.ranks] if status == "paused" else None
        return status, recording.run.run, pauses, recording.closed


class Fallback:
    def __init__(self, session: Session, only: str | None) -> None:
        self._session = session
        self._only = only
        self._lock = threading.Lock()
        self._bundle: dict[str, str] = {}
        self._delivered = self._bundle
        self._handle: Any = None
        self._drawn_from: tuple[object, ...] = ()
        self._drawn_at = self._pictured_at = time.monotonic()
        self._picture = ""

    def text(self) -> str:
        session = self._session
        if self._only == "timeline":
            return str(session.labelled(Timeline(session.window())))
        if self._only == "fsdp":
            return str(session.view(Fsdp))
        return paragraphs("" if self._only else str(session), str(Logs(session.logs())))

    def show(self) -> None:
        # A job that has just begun has nothing to picture, and its cell should return at once.
        self._draw(picture=self._only == "timeline" or stage(self._session)[0] != "running")
        self._handle, self._delivered = display(self._bundle, raw=True, display_id=True), self._bundle
        shell = get_ipython()
        if not shell.kernel.get_parent().get("content", {}).get("allow_stdin"):  # nobody is at a keyboard
            shell.events.register("post_run_cell", self._after_cell)

    def follow(self, *, running: bool, closed: bool) -> None:
        with self._lock:
            now = time.monotonic()
            if not closed and now - self._drawn_at < (_TEXT_EVERY if running else _AFTER_A_STOP):
                return
            if self._sources() != self._drawn_from:
                stopped = not running and stage(self._session) != self._drawn_from[0]
                self._draw(picture=closed or stopped or now - self._pictured_at >= _PICTURE_EVERY)
                self._handle.update(self._bundle, raw=True)

    def _after_cell(self, _result: object) -> None:
        """Send the copy now, because nbconvert hears nothing between cells and ends the kernel after the last one."""
        with self._lock:
            if stage(self._session) != self._drawn_from[0]:
                self._draw(picture=True)
            if self._bundle is not self._delivered:
                self._handle.update(self._bundle, raw=True)
                self._delivered = self._bundle

    def _sources(self) -> tuple[object, ...]:
        with self._session.read() as recording:
            version = recording.version
        return stage(self._session), version, [log.size() for log in self._session.logs()]

    def _draw(self, *, picture: bool) -> None:
        self._drawn_from, self._drawn_at = self._sources(), time.monotonic()
        bundle = {"text/plain": self.text()}
        html = f"<style>{_STYLE}</style><pre>{escape(without_escapes(bundle['text/plain']))}</pre>"
        if picture and self._only in (None, "timeline"):
            from distdebug.views.figure import png  # here, because matplotlib is slow to import

            self._picture, self._pictured_at = png(self._session.window()), self._drawn_at
        if self._picture:
            bundle["image/png"] = self._picture
            html += f'<img alt="The timeline of the ranks" src="data:image/png;base64,{self._picture}">'
        self._bundle = {**bundle, "text/html": f'<div class="dd-static tex2jax_ignore mathjax_ignore">{html}</div>'}
