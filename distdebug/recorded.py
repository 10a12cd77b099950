"""A job as its recording shows it. A live `Job` adds the means to command its ranks."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import msgspec

from distdebug import loading
from distdebug.diagnose import Verdict, assess
from distdebug.diagnose.findings import Finding
from distdebug.errors import UsageError
from distdebug.export.case import Case
from distdebug.export.scrubbing import scrubbed
from distdebug.export.writing import Exported, write
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.logs import Log
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader, collector_paused
from distdebug.settings import seconds
from distdebug.text.words import count, paragraphs, printable
from distdebug.views import report, stacks, status
from distdebug.views.collectives import Collectives
from distdebug.views.display import AnyView, Panel
from distdebug.views.fsdp import Fsdp
from distdebug.views.logs import Logs
from distdebug.views.placement import Placement
from distdebug.views.report import Report
from distdebug.views.reproduction import Reproduction
from distdebug.views.stacks import Stacks
from distdebug.views.timeline import Timeline, window

AnyPath = str | os.PathLike[str]


def load(path: AnyPath | Sequence[AnyPath] | bytes, *, hang_timeout: float | None = None) -> "RecordedJob":
    """Open a recording, finished or still being written. Nothing in it is run.

    It may be a folder, several nodes' folders, an exported .zip or its bytes, a repro notebook, or Flight Recorder
    dumps. For a job under `record`, a wait of `hang_timeout` seconds for a silent rank counts as a hang.
    """
    paths: list[Any] = list(path) if isinstance(path, (list, tuple)) else [path]
    if not isinstance(path, bytes) and not (paths and all(isinstance(each, (str, os.PathLike)) for each in paths)):
        raise UsageError(f"load takes the path of a recording, not {path!r}.")
    timeout = seconds("hang_timeout", hang_timeout, zero=False)
    return RecordedJob(
        loading.open_any(path if isinstance(path, bytes) else [Path(p).expanduser() for p in paths]), timeout
    )


class RecordedJob:
    def __init__(self, folder: Folder, hang_timeout: float | None = None) -> None:
        self._reader = Reader(folder)
        self._hang_timeout = hang_timeout
        self._reading = threading.RLock()
        self._judged: tuple[object, Verdict] | None = None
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
            outcomes = {rank.number: rank.run.outcome for rank in recording.ranks}
        reprs = {rank: outcome.result for rank, outcome in outcomes.items() if isinstance(outcome, ev.Finished)}
        return self._labelled(replace(brief, results=self._returned(reprs), _reprs=reprs))

    @overload
    def logs(self) -> Logs: ...
    @overload
    def logs(self, rank: int) -> str: ...
    def logs(self, rank: int | None = None) -> Logs | str:
        """Everything that a rank and its children have written, or with no rank, the panel that shows all logs."""
        if rank is None:
            panel = Logs(self._logs())
            panel._show = self._show
            return panel
        self._check_rank(rank)
        return self._logs()[rank].read().decode(errors="replace")

    def collectives(self) -> Collectives:
        """Every collective, send and recv, with the ranks side by side."""
        with self._view() as recording:
            return self._labelled(Collectives(recording))

    def stacks(self, *, native: bool = False) -> Stacks:
        """Where each rank failed, waited or was last seen."""
        with self._view() as recording:
            return self._labelled(stacks.recorded(recording))

    def timeline(self) -> Timeline:
        """What each rank was doing and when, with its CPU, memory and GPU."""
        with self._view() as recording:
            return self._labelled(Timeline(window(recording, self._verdict().findings)))

    def fsdp(self) -> Fsdp:
        """The state of every FSDP unit on every rank, and the history of their transitions."""
        with self._view() as recording:
            return self._labelled(Fsdp(recording))

    def placement(self) -> Placement:
        """The device and dtype of every model's tensors on each rank, as last recorded."""
        with self._view() as recording:
            return self._labelled(Placement.of(recording))

    def note(
        self, text: str, *, rank: int | None = None, finding: Finding | int | None = None, at: float | None = None
    ) -> None:
        """Annotate the recording: as a whole, or on a rank, a finding (or its index), or a second of the timeline."""
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"A note is some text, not {text!r}.")
        if rank is not None:
            self._check_rank(rank)
        if at is not None and not (isinstance(at, (int, float)) and 0 <= at < math.inf):
            raise UsageError(f"at must be a number of seconds on the timeline, not {at!r}.")
        if finding is not None and not isinstance(finding, Finding):
            findings = self.report().findings
            if not isinstance(finding, int) or not 0 <= finding < len(findings):
                raise UsageError(f"There is no finding {finding!r}: the report has {count(len(findings), 'finding')}.")
            finding = findings[finding]
        note = ev.Noted(printable(text), rank and int(rank), finding.summary if finding else "", at and float(at))
        try:
            with self._reader.folder.notes.open("ab") as file:
                file.write(msgspec.json.encode(note) + b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write the note to {self.path}: {error.strerror}.") from None

    def export(self, path: str | os.PathLike[str]) -> Exported:
        """Write one file without secrets: .ipynb (a repro), .html, .zip (the recording) or .json (a Perfetto trace)."""
        if not isinstance(path, (str, os.PathLike)):
            raise UsageError(f"export takes a file's path, not {type(path).__name__!r}.")
        with self._view() as recording:
            return write(Path(path).expanduser(), self._reader.folder, recording, _case_in)

    def reproduces(self, original: "RecordedJob") -> Reproduction:
        """Whether this job's leading finding has the rule and the ranks of the original's."""
        if not isinstance(original, RecordedJob):
            raise UsageError(f"reproduces takes a job or a loaded recording, not {type(original).__name__!r}.")
        return self._labelled(Reproduction(self.report(), original.report()))

    def _check_rank(self, rank: object) -> None:
        if not isinstance(rank, Integral) or not 0 <= int(rank) < self.nproc:
            raise UsageError(f"There is no rank {rank!r}: the job has {count(self.nproc, 'rank')}, numbered from 0.")

    def __repr__(self) -> str:
        with self._view() as recording:
            return paragraphs(
                f"{status.title(recording)}, recorded in {self._short_path()}", str(self._brief(recording))
            )

    def _ipython_display_(self) -> None:
        self._show(None)

    # For the dashboard and for `Job`.

    def _show(self, only: str | None) -> None:
        from distdebug.widgets.dashboard import Dashboard

        Dashboard(self, only).show()

    def _short_path(self) -> str:
        if self._reader.folder.name:
            return self._reader.folder.name
        return os.path.relpath(self.path) if self.path.is_relative_to(Path.cwd()) else str(self.path)

    def _logs(self) -> list[Log]:
        return [Log(self._reader.folder, rank.number, rank.clock) for rank in self._reader.recording.ranks]

    def _brief(self, recording: Recording) -> Report:
        """A report without results, which can be slow to fetch."""
        verdict = self._verdict()
        notes = [*self._reader.folder.remarks, *report.notes(recording, verdict.status, time.time())]
        scene = report.scene(recording, verdict.status)
        scrub = partial(scrubbed, recording.provenance.configured)
        return Report(verdict.status, verdict.findings, {}, notes, recording.manifest.simulated_gpus, scene, scrub)

    def _labelled(self, view: AnyView) -> AnyView:
        if isinstance(view, Panel):
            view._show = self._show
        return view._labelled(simulated=bool(self._reader.recording.manifest.simulated_gpus))

    @contextmanager
    def _view(self) -> Iterator[Recording]:
        with self._reading:
            self._reader.poll()
            yield self._reader.recording

    def _verdict(self) -> Verdict:
        recording = self._reader.recording
        state = (recording.version, recording.closed)
        if self._judged is None or self._judged[0] != state or self._judged[1].status == "running":
            with collector_paused():
                self._judged = (state, assess(recording, time.time(), self._hang_timeout))
        return self._judged[1]

    def _returned(self, reprs: dict[int, str]) -> dict[int, Any]:
        return dict(reprs)

    def _actions(self) -> dict[str, Callable[..., object]]:
        return {}


def _case_in(copy: Path) -> Case:
    job = RecordedJob(Folder(copy))
    report = job.report()
    return Case(job._reader.recording, report, job._logs())
