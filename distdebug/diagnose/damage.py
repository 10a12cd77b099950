"""Keeps a damaged recording from deciding a verdict: what a file does not show may still have happened."""

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, Location
from distdebug.diagnose.registry import Stage, declaration
from distdebug.recording import events as ev
from distdebug.recording.model import Recording

_FROM_EVENTS = (Stage.RECOVERY, Stage.SETUP, Stage.EXCEPTION, Stage.NON_FINITE, Stage.OPTIMIZER, Stage.DRIFT)
"""The stages whose rules go by what ranks recorded, and not by what is absent."""
_FROM_PROOF = (Stage.GROUPS, Stage.DIVERGENCE)
_REMEMBERED = "The launcher found this while the job ran. The details were in the records that are lost."


def conclusion(recording: Recording, status: ev.Status, findings: list[Finding]) -> ev.Concluded:
    """Make the launcher's record of its verdict."""
    kept = (
        ev.Conclusion(
            it.family, it.rule, it.severity, it.ranks, it.summary, it.hint, [(at.file, at.line) for at in it.locations]
        )
        for it in findings
    )
    return ev.Concluded(status, tuple(kept), {rank.number: rank.latest for rank in recording.ranks})


def reconcile(job: Analysis, status: ev.Status, findings: list[Finding]) -> tuple[ev.Status, list[Finding]]:
    """Correct the verdict that the rules gave on a damaged recording."""
    recording, unknown = job.recording, _unknown_ranks(job)
    concluded, seen = recording.concluded, recording.manifest.status
    is_outdated = recording.damage.journal and concluded and seen not in (None, concluded.status)
    if concluded and not is_outdated and (recording.damage.ranks or not recording.abandoned):
        is_cut_off = recording.closed and concluded.status in ("running", "paused")
        # After a gap, the evidence for a hang would have wrong counts.
        sound = [it for it in findings if not recording.damage.has_gap or _stands(it, job, unknown)]
        recalled = [_recalled(it, sound, len(job.ranks)) for it in concluded.findings]
        return "interrupted" if is_cut_off else concluded.status, recalled
    if unknown or recording.damage.has_gap:
        findings = [finding for finding in findings if _stands(finding, job, unknown)]
        if status in ("failed", "hung") and not any(finding.severity == "error" for finding in findings):
            status = _plain_status(job)
    if recording.damage.journal and seen:
        return seen, [finding for finding in findings if seen != "ok" or finding.severity != "error"]
    return status, findings


def _unknown_ranks(job: Analysis) -> set[int]:
    """Return the ranks whose fate may have been in the records that are lost."""
    damage = job.recording.damage
    ranks = (
        rank for rank in job.ranks if (damage.journal or rank.number in damage.ranks) and rank.number not in job.hung
    )
    return {rank.number for rank in ranks if not (rank.run.outcome or (rank.exited and rank.exited.code))}


def _stands(finding: Finding, job: Analysis, unknown: set[int]) -> bool:
    rule = declaration(finding.rule, finding.severity)
    if rule is None or rule.stage in _FROM_EVENTS or (finding.family == "crash" and not finding.ranks):
        return True
    # A proof of a hang takes a rank that is not seen to wait for one that can still act, so it holds.
    # After a gap, its explanation would rest on wrong counts.
    is_proved = rule.stage in _FROM_PROOF and bool(job.hung) and not job.recording.damage.has_gap
    return unknown.isdisjoint(finding.ranks) and (rule.stage is Stage.EXIT or is_proved)


def _plain_status(job: Analysis) -> ev.Status:
    if any(rank.error or (rank.exited and rank.exited.code) for rank in job.ranks):
        return "failed"
    if job.hung or job.recording.timed_out:
        return "hung"
    if all(rank.finished for rank in job.ranks):
        return "ok"
    return "interrupted" if job.recording.closed else "running"


def _recalled(kept: ev.Conclusion, findings: list[Finding], nproc: int) -> Finding:
    """Return the whole finding if what survives still gives it, and otherwise what the launcher kept of it."""
    ranks = [rank for rank in kept.ranks if 0 <= rank < nproc]
    places = [Location(ranks, *place) for place in kept.places]
    brief = Finding(kept.family, kept.rule, kept.severity, ranks, kept.summary, _REMEMBERED, kept.hint, places)
    return next((it for it in findings if (it.rule, it.ranks, it.summary) == (kept.rule, ranks, kept.summary)), brief)
