"""Runs the job for its first steps, and then the references that it needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from distdebug.diagnose.reference import Compared
from distdebug.launcher.session import LiveSession
from distdebug.launcher.temporary import Janitor
from distdebug.options import Options
from distdebug.rank import protocol as p
from distdebug.recording import events as ev
from distdebug.recording import traces
from distdebug.recording.traces import Feeding, Plan, Trace
from distdebug.views.report import Report
from distdebug.views.session import Session

_POLL = 0.02
_LEAST_PATIENCE = 5.0
_BATCHES = {"merged": "the ranks' batches merged", "in turn": "the ranks' batches in turn", "whole": "one batch a step"}


@dataclass(frozen=True)
class Run:
    session: Session
    report: Report
    """As it stood before the ranks were ended."""
    ranks: list[Trace]
    feeding: Feeding = "merged"

    @property
    def steps(self) -> int:
        """How many optimizer steps every rank took."""
        return min(len(rank.steps) for rank in self.ranks)

    @property
    def has_failed(self) -> bool:
        return self.report.status in ("failed", "hung")

    @property
    def ending(self) -> traces.Ending | None:
        """Why the rank that came least far was stopped."""
        stopped = [rank for rank in self.ranks if rank.ending]
        return min(stopped, key=lambda rank: len(rank.steps)).ending if stopped else None

    @property
    def stopped_at(self) -> ev.Frame | None:
        return self.ending.line if self.ending else None


@dataclass
class Runs:
    job: Run
    references: list[Run] = field(default_factory=list)

    def compared(self, reference: Run) -> list[Compared]:
        sources = list(self.job.session.recording.sources.values())
        steps = range(reference.steps)
        return [Compared(self.job.ranks, reference.ranks[0], index, reference.feeding, sources) for index in steps]


def run_all(
    options: Options, target: p.Script | p.Function, name: str, steps: int, announce: Callable[[str], None]
) -> Runs:
    plan = Plan(steps, time.time())
    announce(f"Running {name} on {options.nproc} ranks.")
    session = LiveSession(options, replace(target, plan=plan), name)
    scratch = traces.scratch_in(session.folder.path)
    janitor = Janitor(str(scratch))

    def reference(feeding: Feeding, repeats: int) -> Run:
        announce(f"Running it as one process, with {_BATCHES[feeding]}.")
        alone = replace(options, nproc=1, out=str(scratch / feeding), silent_checks="off")
        own = replace(plan, job=scratch, feeding=feeding, repeats=repeats)
        return replace(_follow(LiveSession(alone, replace(target, plan=own), name)), feeding=feeding)

    try:
        runs = Runs(_follow(session))
        if runs.job.steps and not runs.job.has_failed:
            _add_references(runs, reference)
        return runs
    finally:
        janitor.remove()


def _add_references(runs: Runs, reference: Callable[[Feeding, int], Run]) -> None:
    first, repeats = reference("merged", 1), 1
    for step in runs.compared(first)[:1]:
        # A program that keeps its global batch accumulates more on fewer ranks.
        if not step.has_same_inputs and len(step.own.losses) == step.replicas * len(step.first.losses):
            first, repeats = reference("in turn", step.replicas), step.replicas
    runs.references.append(first)
    # One process that accumulates repeats the job's mistakes, such as a mean for each micro-batch.
    steps = runs.compared(first)
    agrees = steps and not any(step.gradients.differing for step in steps)
    if agrees and any(len(step.own.losses) > 1 for step in steps) and traces.accumulates(runs.job.ranks[0]):
        runs.references.append(reference("whole", repeats))


def _follow(session: LiveSession) -> Run:
    scratch = traces.scratch_in(session.folder.path)

    def read() -> list[Trace]:
        return [traces.read(scratch, rank) for rank in range(session.nproc)]

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if session.settle(_POLL) and session.verdict.status != "paused":
                return
            if session.verdict.status == "paused":
                session.go(ev.Order("end"), tuple(range(session.nproc)), 0)

    try:
        began = time.monotonic()
        wait_for(lambda: traces.has_ended(scratch))
        # The other ranks need part of a step at most, but a teacher or an actor never takes one.
        deadline = time.monotonic() + max(time.monotonic() - began, _LEAST_PATIENCE)
        wait_for(lambda: _has_caught_up(read()) or time.monotonic() > deadline)
        run = Run(session, session.report(with_results=False), read())
        if run.ending and run.report.status == "hung":  # they wait for a rank that verify has stopped
            run = replace(run, report=Report("running", []))
        if run.report.status == "running":
            session.append(ev.Notice(f"verify ended the job after {run.steps} optimizer steps."))
        return run
    finally:
        session.close()


def _has_caught_up(ranks: list[Trace]) -> bool:
    """Whether every rank has written the steps of the first to be stopped. The others may be waiting for it."""
    wanted = min((len(rank.steps) for rank in ranks if rank.ending), default=0)
    return all(len(rank.steps) >= wanted for rank in ranks)
