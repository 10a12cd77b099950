"""The answer of `job.reproduces`: did a second run end as the first did?"""

from dataclasses import dataclass

from distdebug.diagnose.findings import Finding
from distdebug.text.words import paragraphs, who
from distdebug.views.display import View
from distdebug.views.report import Report


@dataclass(frozen=True, repr=False)
class Reproduction(View):
    """A verdict that is true if the leading findings have the same rule and blame the same ranks."""

    _now: Report
    _then: Report

    def __bool__(self) -> bool:
        now, then = self._leaders()
        return (now.rule, now.ranks) == (then.rule, then.ranks) if now and then else now is then

    def _leaders(self) -> tuple[Finding | None, Finding | None]:
        """Return the leading findings. If the original had none, a note on speed is put down to the machine."""
        then = next(iter(self._then.findings), None)
        return next((each for each in self._now.findings if then or each.severity != "info"), None), then

    def _text(self) -> str:
        now, then = self._leaders()
        if self:
            return f"The same finding came back: {_cite(now)}" if now else "As in the recording, there is no finding."
        return paragraphs(
            "The finding did not come back." if then else "This run has a finding, and the recording had none.",
            f"Then: {_cite(then)}\nNow:  {_cite(now) if now else f'no finding; the status is {self._now.status}.'}",
        )


def _cite(finding: Finding | None) -> str:
    return f"{finding.summary} ({finding.rule}, {who(finding.ranks)})" if finding else "no finding."
