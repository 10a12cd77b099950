"""Chooses the run that an export is about."""

import time
from dataclasses import dataclass

from distdebug.diagnose import GRACE, Verdict, assess
from distdebug.errors import UsageError
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader
from distdebug.text.words import columns, shorten

_SLIPS = ("NameError", "AttributeError", "SyntaxError", "UnboundLocalError")
_MOST_LISTED = 8


@dataclass(frozen=True)
class Run:
    number: int
    name: str
    verdict: Verdict
    communicated: bool
    slipped: bool
    """Whether it only mistyped a name, as a cell that looks at a failed job may."""
    earlier_seconds: float
    """For how long the same ranks had run code before it."""

    @property
    def went_wrong(self) -> bool:
        return self.verdict.status != "ok" or any(each.severity != "info" for each in self.verdict.findings)

    def row(self) -> list[str]:
        summary = self.verdict.findings[0].summary if self.verdict.findings else ""
        return [f"run={self.number}", self.name, self.verdict.status, shorten(summary, 80)]


def all_in(folder: Folder) -> list[Run]:
    """Return each run as it stood before the ranks were freed from it."""
    reader, runs, seconds = Reader(folder), dict[int, Run](), list[float]()

    def look() -> None:
        recording = reader.recording
        if recording.run.fresh and recording.run.run not in runs:
            seconds.clear()
        if recording.run.recipe and recording.run.run not in runs:
            runs[recording.run.run] = _run_of(recording, sum(seconds))
            seconds.append(seconds_of(recording))

    reader.shown_run, reader.on_run_end = 0, look
    reader.poll()
    look()
    # A watched command's first run gives way to another, without ending, once its ranks have been counted.
    return [
        run for run in runs.values() if run.verdict.status != "running" or run.communicated or run.number == max(runs)
    ]


def seconds_of(recording: Recording) -> float:
    """Return how long the latest run took to come to its end or its hang."""
    began = max([recording.run.t, *(rank.started.t for rank in recording.ranks if rank.started)])
    ends = [rank.run.outcome.t if rank.run.outcome else rank.run.last_progress for rank in recording.ranks]
    ends += (rank.exited.t for rank in recording.ranks if rank.exited and not rank.run.outcome)
    return max(max(ends) - began, 0) + (recording.timed_out.seconds if recording.timed_out else 0)


def _run_of(recording: Recording, earlier_seconds: float) -> Run:
    recipe = recording.run.recipe
    name = (recipe.name if recipe else "") or recording.manifest.target
    communicated = any(rank.run.ops for rank in recording.ranks)
    errors = [rank.error.type for rank in recording.ranks if rank.error]
    slipped = bool(errors) and recording.run.cell and not communicated and all(each in _SLIPS for each in errors)
    verdict = assess(recording, time.time() + GRACE * bool(recording.closed))
    return Run(recording.run.run, shorten(name, 40), verdict, communicated, slipped, earlier_seconds)


def choose(runs: list[Run], wanted: int | str | None) -> Run:
    """Return the run with this number or label. By default it is the latest that went wrong, or else the latest."""
    if wanted is None:
        wrong = [run for run in runs if run.went_wrong]
        real = [run for run in wrong if not run.slipped]
        # A slip gives way to the fault before it, unless the user had gone back to work in between.
        if real and not any(run.communicated for run in runs if real[-1].number < run.number < wrong[-1].number):
            return real[-1]
        return (wrong or runs)[-1]
    if type(wanted) is int and -len(runs) <= wanted < 0:
        return runs[wanted]
    if found := [run for run in runs if wanted in (run.number, run.name) and wanted is not True]:
        return found[-1]
    raise UsageError(f"There is no run {wanted!r}." + f" Choose one of these:\n{listed(runs)}" * bool(runs))


def listed(runs: list[Run]) -> str:
    """List the latest runs, and the latest that went wrong."""
    shown = {run.number for run in [*runs[-3:], *[run for run in runs if run.went_wrong][-_MOST_LISTED:]]}
    return columns([run.row() for run in runs if len(runs) <= _MOST_LISTED or run.number in shown])
