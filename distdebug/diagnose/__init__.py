"""Pure functions from a recording to findings."""

from dataclasses import dataclass, field
from typing import Literal

from distdebug.diagnose import rules
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding
from distdebug.recording.model import Recording

Status = Literal["running", "ok", "failed", "hung", "paused", "interrupted"]

GRACE = 3.0
"""Seconds that ranks which still run are given to reach the fault too, so that it is blamed on the right ones."""


@dataclass(frozen=True)
class Verdict:
    status: Status
    findings: list[Finding] = field(default_factory=list)


def assess(recording: Recording, now: float, hang_timeout: float | None = None) -> Verdict:
    if _is_uneventful(recording):
        return Verdict("ok" if all(map(recording.has_ended, recording.ranks)) else "running")
    job = Analysis(recording, hang_timeout)
    findings = rules.apply(job)
    return Verdict(_status(job, findings, now), findings)


def _is_uneventful(recording: Recording) -> bool:
    """As most cells are, which should not wait for every rule to find that out."""
    if not recording.run.cell or recording.interrupted or recording.closed:
        return False
    signs = ((r.exited, r.error, r.run.ops, r.run.steps, r.run.wait, r.run.paused, r.run.gpus) for r in recording.ranks)
    return not any(map(any, signs))


def _status(job: Analysis, findings: list[Finding], now: float) -> Status:
    recording = job.recording
    errors = [finding for finding in findings if finding.severity == "error"]
    if any(rank.run.interrupt_failed for rank in recording.ranks):
        return "hung"
    if recording.interrupted and not (errors and any(rank.exited for rank in recording.ranks)):
        return "interrupted"
    if not errors:
        present = recording.recorded
        lost = recording.manifest.observed and any(rank.error for rank in present)
        if present and all(map(recording.has_ended, present)) and not lost:
            return "ok"
        return "interrupted" if recording.closed else "paused" if job.is_paused(now - GRACE) else "running"
    over = recording.closed or job.timed_out or job.settled
    if not over and now - job.onset < GRACE:
        return "running"
    killed = any(rank.stopped or rank.vanished for rank in recording.ranks)
    failed = errors[0].family in ("crash", "device") or (any(rank.error for rank in recording.ranks) and not killed)
    return "failed" if failed else "hung"
