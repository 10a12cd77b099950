"""The answer of `job.reproduces`: did a second run end as the first did?"""

from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Finding
from distdebug.recording.events import Error
from distdebug.text.words import paragraphs, who
from distdebug.views.display import View
from distdebug.views.report import Report
from distdebug.views.session import Session


@dataclass(frozen=True, repr=False)
class Reproduction(View):
    """A verdict that is true if the leading findings have the same rule, ranks and type of exception."""

    _now: Report
    _then: Report
    _errors: tuple[Error | None, Error | None]
    """What the first blamed rank raised, now and then."""

    def __bool__(self) -> bool:
        now, then = self._leaders()
        if not (now and then):
            return now is then
        # Any slip in a repro gives an exception on some ranks.
        types = {error.type for error in self._errors if error and now.family == "crash"}
        return (now.rule, now.ranks) == (then.rule, then.ranks) and len(types) < 2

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


def reproduction(now: Session, then: Session) -> Reproduction:
    return now.labelled(Reproduction(now.report(), then.report(), (_blamed_error(now), _blamed_error(then))))


def _blamed_error(session: Session) -> Error | None:
    with session.read() as recording:
        blamed = {rank for finding in session.verdict.findings[:1] for rank in finding.ranks}
        return next((rank.error for rank in recording.ranks if rank.error and rank.number in blamed), None)


def strictly(verdict: Reproduction) -> tuple[bool, str]:
    """Judge a run of unchanged code, where an exception also has to come from the same line. Says why if it differs."""
    frames = [describe.innermost(error.stack) for error in verdict._errors if error]
    lines = list(dict.fromkeys(frame.code for frame in frames if frame and frame.code))
    if verdict and len(lines) > 1 and verdict._then.findings[0].family == "crash":
        return False, f"The error came from `{lines[0]}`, and not from `{lines[1]}`."
    return bool(verdict), "" if verdict else verdict._text()


def _cite(finding: Finding | None) -> str:
    return f"{finding.summary} ({finding.rule}, {who(finding.ranks)})" if finding else "no finding."
