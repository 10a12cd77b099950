"""A job as its recording shows it. A live `Job` adds the means to command its ranks."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from distdebug.diagnose import Verdict, assess
from distdebug.diagnose.findings import paragraphs
from distdebug.errors import UsageError
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.logs import Log
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader
from distdebug.views import report, stacks, status
from distdebug.views.collectives import Collectives
from distdebug.views.display import AnyView
from distdebug.views.fsdp import Fsdp
from distdebug.views.placement import Placement
from distdebug.views.report import Report
from distdebug.views.stacks import Stacks
from distdebug.words import count


def load(path: str | os.PathLike[str]) -> "RecordedJob":
    """Open a recording, finished or still being written. Nothing in it is run."""
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"load takes the path of a recording's folder, not {type(path).__name__!r}.")
    return RecordedJob(Path(path).expanduser())


class RecordedJob:
    def __init__(self, path: Path) -> None:
        self._reader = Reader(Folder(path.absolute()))
        self._reading = threading.RLock()
        self._on_restart: list[Callable[[], None]] = []

    @property
    def path(self) -> Path:
        """The recording's folder."""
        return self._reader.folder.path

    @property
    def nproc(self) -> int:
        return self._reader.recording.manifest.nproc

    def report(self) -> Report:
        """How the latest run stands now."""
        with self._view() as recording:
            brief = self._brief(recording)
            outcomes = {rank.number: rank.now.outcome for rank in recording.ranks}
        finished = {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, ev.Finished)}
        return self._labelled(replace(brief, results=self._returned(finished)))

    def logs(self, rank: int) -> str:
        """Everything that a rank and its children have written to stdout and stderr."""
        if not isinstance(rank, Integral) or not 0 <= rank < self.nproc:
            raise UsageError(f"There is no rank {rank!r}: the job has {count(self.nproc, 'rank')}, numbered from 0.")
        return self._logs()[rank].read().decode(errors="replace")

    def collectives(self) -> Collectives:
        """Every collective, send and recv, with the ranks side by side."""
        with self._view() as recording:
            return self._labelled(Collectives(recording))

    def stacks(self, *, native: bool = False) -> Stacks:
        """Where each rank failed, waited or was last seen."""
        with self._view() as recording:
            return self._labelled(stacks.recorded(recording))

    def fsdp(self) -> Fsdp:
        """The state of every FSDP unit on every rank, and the history of their transitions."""
        with self._view() as recording:
            return self._labelled(Fsdp(recording, self._show_stepper))

    def placement(self) -> Placement:
        """The device and dtype of every model's tensors on each rank, as last recorded."""
        with self._view() as recording:
            return self._labelled(Placement.of(recording))

    def __repr__(self) -> str:
        with self._view() as recording:
            return paragraphs(
                f"{status.title(recording)}, recorded in {self._short_path()}", str(self._brief(recording))
            )

    def _ipython_display_(self) -> None:
        from distdebug.widgets.dashboard import Dashboard

        Dashboard(self).show()

    def _show_stepper(self) -> None:
        from distdebug.widgets.stepper import Stepper

        Stepper(self).show()

    # For the dashboard and for `Job`.

    def _short_path(self) -> str:
        return os.path.relpath(self.path) if self.path.is_relative_to(Path.cwd()) else str(self.path)

    def _logs(self) -> list[Log]:
        return [Log(self._reader.folder, rank) for rank in range(self.nproc)]

    def _brief(self, recording: Recording) -> Report:
        """A report without results, which can be slow to fetch."""
        verdict = self._verdict()
        notes = report.notes(recording, verdict.status, time.time())
        scene = report.scene(recording, verdict.status)
        return Report(verdict.status, verdict.findings, {}, notes, recording.manifest.simulated_gpus, scene)

    def _labelled(self, view: AnyView) -> AnyView:
        return view._labelled(simulated=bool(self._reader.recording.manifest.simulated_gpus))

    @contextmanager
    def _view(self) -> Iterator[Recording]:
        with self._reading:
            recording = self._reader.recording
            abandoned = not recording.manifest.launcher_is_alive()
            self._reader.poll()
            recording.closed |= abandoned
            yield recording

    def _verdict(self) -> Verdict:
        return assess(self._reader.recording, time.time())

    def _returned(self, finished: dict[int, ev.Finished]) -> dict[int, Any]:
        return {rank: event.result for rank, event in finished.items()}

    def _actions(self) -> dict[str, Callable[..., object]]:
        return {}
