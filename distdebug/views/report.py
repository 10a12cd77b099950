"""How a run stands."""

from dataclasses import asdict, dataclass, field
from typing import Any

from distdebug.diagnose import Status, describe, waits
from distdebug.diagnose.findings import Finding, paragraphs
from distdebug.diagnose.rules.stuck import STATES
from distdebug.recording.model import Recording
from distdebug.views.display import View
from distdebug.words import capital, count, fold, shorten, who

JSON_FORMAT = 1
_WORTH_MENTIONING = 1.0


@dataclass(frozen=True, repr=False)
class Report(View):
    status: Status
    findings: list[Finding] = field(default_factory=list)
    """Root cause first."""
    results: dict[int, Any] = field(default_factory=dict)
    """What each rank's function, or its cell's last expression, returned. From a loaded recording, its repr."""
    notes: list[str] = field(default_factory=list)
    """Remarks that are no fault of the job: who is waiting for whom, or what an interrupt could not repair."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        findings = [asdict(finding) for finding in self.findings]
        return {"format": JSON_FORMAT, "status": self.status, "findings": findings, "notes": self.notes}

    def __str__(self) -> str:
        findings = list(map(str, self.findings))
        if self.status == "interrupted" and findings:
            findings = [f"Before that: {self.findings[0].summary}"]
        headline = {"ok": "Finished.", "running": "Still running.", "interrupted": "Interrupted."}.get(self.status)
        shown = {rank: shorten(repr(value), 200) for rank, value in self.results.items() if value is not None}
        results = "\n".join(f"{capital(who(ranks))} returned {text}" for ranks, text in fold(shown)[:8])
        return paragraphs(headline, results if self.status == "ok" else "", *findings, "\n".join(self.notes))


def notes(recording: Recording, status: Status, now: float) -> list[str]:
    found = list(dict.fromkeys(text for _, text in recording.notices))
    found += [f"{name} has {count(n, 'damaged record')}; the rest is shown." for name, n in recording.damaged.items()]
    late = {r.number: r.exited.signal or f"code {r.exited.code}" for r in recording.ranks if r.exited and r.now.outcome}
    found += [f"After its code had ended, {who(ranks)} exited with {how}." for ranks, how in fold(late)]
    return found + (live_waits(recording, now) if status == "running" else [])


def live_waits(recording: Recording, now: float) -> list[str]:
    sentences = []
    for stall in waits.stalls(recording):
        seen = recording.ranks[stall.awaited[0]].now.seen
        if now - stall.since < _WORTH_MENTIONING or set(stall.awaited) & set(stall.waiting):
            continue
        sentence = f"{who(stall.waiting, 'has', 'have')} waited {now - stall.since:.0f} s for {who(stall.awaited)}"
        if seen and seen.t >= stall.since and seen.stack:
            which = ", which is" if len(stall.awaited) == 1 else f"; rank {stall.awaited[0]} is"
            sentence += f"{which} at {describe.place(seen.stack)} and {STATES[seen.state]}"
        sentences.append(sentence + ".")
    return sentences
