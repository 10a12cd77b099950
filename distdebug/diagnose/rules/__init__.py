"""One rule a file. Each takes the job and yields findings; `apply` orders them, root cause first."""

from collections.abc import Callable, Iterable

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.rules import (
    abandoned,
    cleanup,
    cycles,
    data,
    devices,
    drift,
    ends,
    exceptions,
    fsdp,
    gpu_sharing,
    groups,
    mismatch,
    models,
    nonfinite,
    pairing,
    slow,
    stuck,
    unattended,
    unfreed,
    untrained,
)

Rule = Callable[[Analysis], Iterable[Finding]]

# Waits that follow from a crash are not findings of their own, and neither are those that follow from another hang.
CRASHES: tuple[Rule, ...] = (devices.find, fsdp.find, exceptions.find, ends.find, cleanup.find)
HANGS: tuple[Rule, ...] = (
    groups.find,
    mismatch.find,
    abandoned.find,
    cycles.find,
    unattended.vanished,
    unattended.behind,
    unattended.elsewhere,
    stuck.find,
    exceptions.lost_peers,
)
# These read the whole run, so they wait for its end.
WARNINGS: tuple[Rule, ...] = (pairing.find, abandoned.never_matched, gpu_sharing.find)
# These show while the job runs.
SILENT: tuple[Rule, ...] = (untrained.find, drift.find, data.find)


def apply(job: Analysis) -> list[Finding]:
    findings = list(models.find(job)) or _crashes(job)
    for rule in HANGS:
        findings = findings or list(rule(job))
    if job.settled and not findings:
        findings = [finding for rule in WARNINGS for finding in rule(job)]
    healthy = not any(finding.severity == "error" for finding in findings)
    # A NaN may explain a later crash, and leaves nothing to compare.
    findings += list(nonfinite.find(job)) or [finding for rule in SILENT if healthy for finding in rule(job)]
    if healthy and job.over:
        findings += slow.find(job)
    return [*unfreed.find(job), *findings]


def _crashes(job: Analysis) -> list[Finding]:
    def began(finding: Finding) -> float:
        ranks = [job.ranks[number] for number in finding.ranks]
        return min((rank.run.outcome or rank.exited or job.recording.run).t for rank in ranks)

    return sorted((finding for rule in CRASHES for finding in rule(job)), key=began)
