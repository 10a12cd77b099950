"""Pure functions from a recording to findings."""

from dataclasses import dataclass, field, replace

from distdebug.diagnose import damage
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, title
from distdebug.diagnose.pacing import Paced
from distdebug.diagnose.pipeline import Pipeline
from distdebug.recording.events import Status as Status
from distdebug.recording.model import Recording

GRACE = 3.0
"""Seconds that ranks which still run are given to reach the fault too, so that it is blamed on the right ones."""


@dataclass(frozen=True)
class Verdict:
    status: Status
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What went wrong in the diagnosis itself."""


def assess(recording: Recording, now: float, hang_timeout: float | None = None, paced: Paced | None = None) -> Verdict:
    """Diagnose the latest run. `hang_timeout` is for jobs under `record`, which have no launcher to apply one.

    A caller that follows a running job passes the same `paced` each time.
    """
    if _is_uneventful(recording) and not recording.damage:
        return Verdict("ok" if all(map(recording.has_ended, recording.ranks)) else "running")
    job = Analysis(recording, hang_timeout)
    pipeline = Pipeline(job, paced or Paced())
    findings = pipeline.run()
    if job.crashed_instead:
        findings = [replace(it, _title="Failed") if title(it) == "Hang" else it for it in findings]
    status = _status(job, findings, now)
    if recording.damage:
        status, findings = damage.reconcile(job, status, findings)
    return Verdict(status, findings, list(dict.fromkeys(pipeline.notes)))


def _is_uneventful(recording: Recording) -> bool:
    """Most cells issue no op and take no step. They should not have to wait for every rule to find that out."""
    if not recording.run.cell or recording.interrupted or recording.closed:
        return False
    runs = (rank.run for rank in recording.ranks)
    busy = any(run.ops or run.steps or run.wait or run.paused or run.gpus or run.others for run in runs)
    return not busy and not any(rank.exited or rank.error for rank in recording.ranks)


def _status(job: Analysis, findings: list[Finding], now: float) -> Status:
    recording = job.recording
    errors = [finding for finding in findings if finding.severity == "error"]
    if any(rank.run.interrupt_failed for rank in job.ranks):
        return "hung"
    if recording.interrupted and not (errors and any(rank.exited for rank in job.ranks)):
        return "interrupted"
    if not errors:
        return _status_without_errors(job, now)
    is_final = recording.closed or recording.command_exit or job.timed_out or job.settled
    if recording.is_restarting or (not is_final and now - job.onset < GRACE):
        return "running"
    raised = any(rank.error for rank in job.ranks)
    killed = any(rank.stopped or rank.vanished for rank in job.ranks)
    failed = errors[0].family == "crash" or (raised and (errors[0].family == "device" or not killed))
    return "failed" if failed or job.crashed_instead else "hung"


def _status_without_errors(job: Analysis, now: float) -> Status:
    recording = job.recording
    ended = [rank for rank in recording.recorded if recording.has_ended(rank)]
    crashed = any(not rank.finished for rank in ended if rank.number in recording.run.ranks)
    if (exit := recording.command_exit) and (exit.code or recording.unjoined):
        return "failed"
    if ended and len(ended) == len(recording.recorded) and not crashed:
        return "ok" if not recording.awaits_command else "interrupted" if recording.closed else "running"
    if recording.closed and recording.unrecorded and any(rank.error for rank in ended):  # the cause is on such a rank
        return "failed"
    # The rule that would have explained this has failed. The job must still come to an end.
    if not recording.manifest.observed and (job.settled or job.timed_out):
        return "failed" if crashed else "hung"
    return "interrupted" if recording.closed else "paused" if job.is_paused(now - GRACE) else "running"
