"""Whether a second run ended as the first did."""

from dataclasses import dataclass

from distdebug.diagnose.findings import Finding, paragraphs
from distdebug.views.display import View
from distdebug.views.report import Report
from distdebug.words import who


@dataclass(frozen=True, repr=False)
class Reproduction(View):
    """True if the leading finding has the same rule and blames the same ranks."""

    _now: Report
    _then: Report

    def __bool__(self) -> bool:
        now, then = _leading(self._now), _leading(self._then)
        return (now.rule, now.ranks) == (then.rule, then.ranks) if now and then else now is then

    def _text(self) -> str:
        now, then = _leading(self._now), _leading(self._then)
        if self:
            return f"The same finding came back: {_brief(now)}" if now else "As in the recording, there is no finding."
        return paragraphs(
            "The finding did not come back." if then else "This run has a finding, and the recording had none.",
            f"Then: {_brief(then)}\nNow:  {_brief(now) if now else f'no finding; the status is {self._now.status}.'}",
        )


def _leading(report: Report) -> Finding | None:
    return next((finding for finding in report.findings if finding.severity != "info"), None)


def _brief(finding: Finding | None) -> str:
    return f"{finding.summary} ({finding.rule}, {who(finding.ranks)})" if finding else "no finding."
