"""A recording that is kept up to date, with its diagnosis. Jobs, widgets and exports all read through a session."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from distdebug.diagnose import GRACE, Status, Verdict, assess
from distdebug.diagnose.pacing import Paced
from distdebug.errors import UsageError
from distdebug.recording import events as ev
from distdebug.recording.folder import COMMAND, Folder
from distdebug.recording.logs import Log
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader, collector_paused
from distdebug.text.controls import visible
from distdebug.text.words import paragraphs
from distdebug.views import damage, report, stacks, timeline
from distdebug.views.display import AnyView, labelled
from distdebug.views.fsdp import Fsdp
from distdebug.views.placement import Placement
from distdebug.views.scrubbing import Context
from distdebug.views.timeline_data import Window

_ROUTINE_REST = 1.0


class Session:
    """The read-only part of a job. The launcher's `LiveSession` adds the processes."""

    def __init__(self, folder: Folder, hang_timeout: float | None = None, *, live: bool = False) -> None:
        self.folder = folder
        self.live = live
        self.reader = Reader(folder, live=live)
        self.verdict = Verdict("running")
        self.changed = threading.Condition()
        """Guards the recording, and is notified of each new verdict."""
        self.on_restart: list[Callable[[], None]] = []
        self._hang_timeout = hang_timeout
        self._paced = Paced()
        self._is_stale, self._diagnosed = False, -math.inf
        self._failures: dict[str, str] = {}

    @property
    def recording(self) -> Recording:
        return self.reader.recording

    @property
    def nproc(self) -> int:
        return len(self.recording.ranks)

    @contextmanager
    def read(self) -> Iterator[Recording]:
        """Bring the recording and the verdict up to date, and keep other threads from changing them."""
        with self.changed:
            self.refresh()
            yield self.recording

    def refresh(self, *, force: bool = False, routine: bool = False) -> None:
        """Read what is new. A `routine` refresh diagnoses a job that just trains at most once a second."""
        with self.changed:
            was_closed = self.recording.closed
            self._is_stale |= self.reader.poll(self._take_unwritten()) or force or self.recording.closed != was_closed
            if routine and time.monotonic() < self._diagnosed + _ROUTINE_REST and self._just_trains():
                return
            if self._is_stale or self._may_change_with_time():
                self._update_verdict()

    def _update_verdict(self) -> None:
        self.verdict = self._diagnose()
        self._is_stale, self._diagnosed = False, time.monotonic()
        if self.verdict.status != "running":
            self._on_settled()
        self.changed.notify_all()

    def _just_trains(self) -> bool:
        """Whether every rank is at work, so that no hang and no crash is waiting to be found."""
        if self.verdict.status != "running" or any(it.severity == "error" for it in self.verdict.findings):
            return False
        runs = (rank.run for rank in self.recording.ranks)
        return all((it.ops or it.steps) and not (it.wait or it.outcome or it.paused or it.rendezvous) for it in runs)

    def _take_unwritten(self) -> list[tuple[int, ev.Event]]:
        """Return the events that ranks have sent since the last call, because they could not write them."""
        return []

    def _on_settled(self) -> None:
        """Called before anybody hears of a verdict other than "running"."""

    def _may_change_with_time(self) -> bool:
        """A launcher records its timeouts, so there only a finding or a pause can ripen without a new event."""
        paused = any(rank.run.paused for rank in self.recording.ranks)
        ripening = paused or self.verdict.findings or "diagnosis" in self._failures
        return self.verdict.status == "running" and (not self.live or bool(ripening))

    def _diagnose(self) -> Verdict:
        self._failures.pop("diagnosis", None)
        with self.guard("diagnosis"), nullcontext() if self.live else collector_paused():
            return assess(self.recording, time.time(), self._hang_timeout, self._paced)
        return Verdict(_status_without_diagnosis(self.recording))

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Turn an error in a part of distdebug into a note in the report, so that it cannot block the job."""
        try:
            yield
        except Exception as error:
            self._failures[what] = f"distdebug's {what} failed, so this report may miss something: {error!r}"

    def append(self, event: ev.Event) -> None:
        """Record an event of the launcher's."""
        # A resource sample changes no verdict, and diagnosing a long hung run again is not cheap.
        is_sample = isinstance(event, ev.Sampled)
        with self.changed:
            self.refresh(routine=is_sample)
            event.t = time.time()  # later than all that has been read
            self.reader.append(event)
            if not is_sample:
                self._update_verdict()

    def annotate(self, note: ev.Noted) -> None:
        try:
            with self.folder.notes.open("ab") as file:
                file.write(msgspec.json.encode(note) + b"\n")
        except OSError as error:
            raise UsageError(f"Cannot write the note to {self.folder.path}: {error.strerror}.") from None

    @property
    def blamed(self) -> list[int]:
        """The ranks that the leading error names, unless it names all of them."""
        errors = [finding for finding in self.verdict.findings if finding.severity == "error"]
        return errors[0].ranks if errors and len(errors[0].ranks) < self.nproc else []

    def report(self, *, with_results: bool = True, with_earlier: bool = True) -> report.Report:
        """Report on the latest run, and name the faults of `earlier` ones. Copying results from ranks can be slow."""
        with self.read() as recording:
            verdict, notes, preface = self.verdict, [*self.folder.remarks, *self.verdict.notes], ""
            with self.guard("description of the ranks"):
                notes += report.notes(recording, verdict.status, time.time())
                notes += report.earlier_faults(recording) if with_earlier else []
                details = report.pause_details(recording) if verdict.status == "paused" else ""
                preface = paragraphs(report.preface(recording, verdict.status), details)
            notes += list(self._failures.values())
            explained = any(finding.severity == "error" for finding in verdict.findings)
            headline = damage.headline(recording, verdict.status, explained=explained)
            outcomes = {rank.number: rank.run.outcome for rank in recording.ranks if with_results}
            gpus, context = recording.manifest.simulated_gpus, self.context()
        reprs = {rank: outcome.result for rank, outcome in outcomes.items() if isinstance(outcome, ev.Finished)}
        results = self._results(reprs)
        made = report.Report(verdict.status, verdict.findings, results, notes, gpus, preface, context, reprs)
        return self.labelled(replace(made, _headline=headline))

    def _results(self, reprs: dict[int, str]) -> dict[int, Any]:
        return dict(reprs)

    def logs(self) -> list[Log]:
        """Return the ranks' logs, and after them that of a watched command."""
        logs = [Log(self.folder, rank.number, rank.clock) for rank in self.recording.ranks]
        return [*logs, Log(self.folder, COMMAND)] if self.folder.log(COMMAND).exists() else logs

    def context(self) -> Context:
        """Return the places in which to look for the job's secrets."""
        with self.changed:
            return Context.of(self.recording, self.folder)

    def stacks(self, *, native: bool = False) -> stacks.Stacks:
        return self.view(lambda recording: stacks.recorded(recording, self.blamed))

    def placement(self) -> Placement:
        return self.view(Placement.of)

    def fsdp(self) -> Fsdp:
        return self.view(lambda recording: Fsdp(recording, self.verdict.findings))

    def window(self, bounds: Sequence[float] | None = None) -> Window:
        with self.read() as recording:
            return timeline.window(recording, self.verdict.findings, bounds)

    def view(self, make: Callable[[Recording], AnyView]) -> AnyView:
        with self.read() as recording:
            return self.labelled(make(recording))

    def labelled(self, view: AnyView) -> AnyView:
        return labelled(view, simulated=bool(self.recording.manifest.simulated_gpus))

    @property
    def location(self) -> str:
        """Where the recording is, as messages give it."""
        path = self.folder.path
        return self.folder.name or (os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))

    def __str__(self) -> str:
        latest = self.report(with_results=False)
        return paragraphs(visible(f"{report.title(self.recording)}, recorded in {self.location}"), str(latest))


def _status_without_diagnosis(recording: Recording) -> Status:
    """Tell from the plainest facts whether the run is over, so that `wait` returns although `assess` raises."""
    running = [rank for rank in recording.recorded if not recording.has_ended(rank)]
    blocked = [rank for rank in running if rank.run.wait and time.time() - rank.run.wait.since > GRACE]
    if recording.interrupted:
        return "interrupted"
    if any(rank.error or (rank.exited and not rank.finished) for rank in recording.ranks):
        return "failed"
    if recording.command_exit and (recording.command_exit.code or recording.unjoined):
        return "failed"
    if recording.recorded and not running and not recording.awaits_command:
        return "ok"
    if recording.timed_out or (blocked and len(blocked) == len(running)):
        return "hung"
    return "interrupted" if recording.closed else "paused" if any(rank.run.paused for rank in running) else "running"
