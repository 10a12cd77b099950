"""A static copy of the dashboard, as text and a picture, which a saved notebook shows once the kernel is gone."""

import threading
import time
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from IPython import get_ipython
from IPython.display import display

from distdebug.text.controls import visible
from distdebug.text.words import paragraphs
from distdebug.views.display import wrapped
from distdebug.views.logs import Logs
from distdebug.views.mesh import Mesh
from distdebug.views.report import title
from distdebug.views.session import Session
from distdebug.views.timeline import Timeline
from distdebug.widgets.summary import Data, load_call

# Seconds between drawings, since a picture is costly and nobody looks at it while the widget lives.
_AFTER_A_STOP, _TEXT_EVERY, _PICTURE_EVERY = 2.0, 10.0, 120.0
# Without a kernel, JupyterLab shows an error in the widget's place, just above.
_STYLE = ".jp-OutputArea-child:has(+ .jp-OutputArea-child .dd-static):not(:has(.distdebug)) {display: none}"


def stage(session: Session) -> tuple[object, ...]:
    """Return a value that changes when the job starts, stops, pauses or is closed."""
    with session.read() as recording:
        status = session.verdict.status
        pauses = [rank.run.paused for rank in recording.ranks] if status == "paused" else None
        return status, recording.run.run, pauses, recording.closed


class Fallback:
    def __init__(self, session: Session, only: str | None, tell_page: Callable[[Data], None], *, final: bool) -> None:
        """A `final` copy is a cell's verdict. It is never redrawn, and leaves the logs to the cell."""
        self._session = session
        self._only = only
        self._tell_page = tell_page
        self._metadata = {"distdebug": uuid4().hex}
        self._lock = threading.Lock()
        self._final = final
        self._bundle: dict[str, str] = {}
        self._delivered = self._bundle
        self._handle: Any = None
        self._content: tuple[object, ...] = ()
        self._drawn_from: tuple[object, ...] = ()
        self._drawn_at = self._pictured_at = time.monotonic()
        self._pictured_stage: object = None
        self._picture = ""

    def text(self) -> str:
        session = self._session
        if self._only == "timeline":
            return str(session.labelled(Timeline(session.window())))
        if self._only == "mesh":
            return str(session.view(Mesh))
        if self._only == "fsdp":
            return str(session.fsdp())
        if self._final:
            return str(session.report(with_results=False, with_earlier=False))
        return paragraphs("" if self._only else self._verdict(), str(Logs(session.logs())))

    def _verdict(self) -> str:
        report = self._session.report(with_results=False)
        if report.status != "running":
            return str(self._session)
        heading = f"{title(self._session.recording)}, with no verdict yet."
        return paragraphs(heading, *map(str, report.findings), visible("\n".join(report.notes)))

    def prepare(self) -> None:
        # A job that has just begun has nothing to picture, and its cell should return at once.
        self._draw(picture=self._only == "timeline" or not (self._final or stage(self._session)[0] == "running"))

    def show(self) -> None:
        """Display what `prepare` drew."""
        self._handle = display(self._bundle, metadata=self._metadata, raw=True, display_id=True)
        self._delivered = self._bundle
        shell = get_ipython()
        if not self._final and not shell.kernel.get_parent().get("content", {}).get(
            "allow_stdin"
        ):  # nobody is at a keyboard
            shell.events.register("post_run_cell", self._after_cell)

    def follow(self, *, running: bool, closed: bool) -> None:
        """Redraw the copy if that is due. A new verdict is written at once, and its picture follows."""
        with self._lock:
            now, current = time.monotonic(), stage(self._session)
            rested = now - self._drawn_at >= (_TEXT_EVERY if running else _AFTER_A_STOP)
            if self._final or not (closed or rested or current != self._drawn_from[0]):
                return
            stopped = rested and not running and current != self._pictured_stage
            if stopped or self._sources() != self._drawn_from:
                before = self._bundle
                self._draw(picture=closed or stopped or now - self._pictured_at >= _PICTURE_EVERY)
                if self._bundle is not before:
                    self._send()

    def _after_cell(self, _result: object) -> None:
        """Send the copy now, because nbconvert hears nothing between cells and ends the kernel after the last one."""
        with self._lock:
            current = stage(self._session)
            if current != (self._drawn_from[0] if current[0] == "running" else self._pictured_stage):
                self._draw(picture=True)
            if self._bundle is not self._delivered:
                self._send()
                self._delivered = self._bundle

    def _send(self) -> None:
        self._handle.update(self._bundle, metadata=self._metadata, raw=True)
        self._tell_page({"data": self._bundle, "metadata": self._metadata})

    def _sources(self) -> tuple[object, ...]:
        with self._session.read() as recording:
            version = recording.version
        return stage(self._session), version, [log.size() for log in self._session.logs()]

    def _draw(self, *, picture: bool) -> None:
        self._drawn_from, self._drawn_at = self._sources(), time.monotonic()
        closed = self._session.recording.closed  # read before the text, which is then no older
        if picture:
            self._pictured_stage, self._pictured_at = self._drawn_from[0], self._drawn_at
        if picture and self._only in (None, "timeline"):
            from distdebug.views.figure import png  # here, because matplotlib is slow to import

            self._picture = png(self._session.window())
        text = self.text()
        if self._content != (text, self._picture, closed):
            self._content = (text, self._picture, closed)
            self._bundle = _bundle(text if closed or self._final else paragraphs(self._date(), text), self._picture)

    def _date(self) -> str:
        """Date the copy of an open job, which may be read long after the job has moved on."""
        now = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        return f"As of {now}. To see how the job ended, run {load_call(self._session)}."


def _bundle(text: str, picture: str) -> dict[str, str]:
    bundle = {"text/plain": text}
    html = f"<style>{_STYLE}</style>{wrapped(text)}"
    if picture:
        bundle["image/png"] = picture
        html += f'<img style="max-width:100%" alt="The timeline of the ranks" src="data:image/png;base64,{picture}">'
    return {**bundle, "text/html": f'<div class="dd-static">{html}</div>'}
