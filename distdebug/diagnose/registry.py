"""How a rule is declared. A rule is a function in `rules/` with `@rule(...)` above it, and is listed nowhere else."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from distdebug.recording.events import Family as Family
from distdebug.recording.events import Severity as Severity

Check = TypeVar("Check", bound=Callable[[Any], Any])

_SEVERITIES: dict[Family, Severity] = {"silent": "warning", "slow": "info"}
_TITLES: dict[Family, str] = {"crash": "Failed", "device": "Failed", "stuck": "Stuck", "silent": "Differs"}


class Stage(Enum):
    """When a rule runs, and what it is given. `pipeline.py` puts the stages in order.

    A rule is given the job's `Analysis`, unless its stage says otherwise.
    """

    RECOVERY = auto()
    """After an interrupt."""
    SETUP = auto()
    """For faults in setting a job up, which also explain any crash that follows."""
    EXCEPTION = auto()
    """Given a `Failure`, once for each exception. Only the first rule that answers counts."""
    EXIT = auto()
    """For ranks that ended without an exception to show."""
    GROUPS = auto()
    """For hangs in making a process group. Only the first rule that answers counts."""
    DIVERGENCE = auto()
    """Given the `Divergence` at which the job hangs. Only the first rule that answers counts."""
    STALL = auto()
    """For waits that cannot be proved to be endless. Only the first rule that answers counts."""
    FINISHED = auto()
    """Once, for a job that ended with no fault, so these rules may take the time to read every op."""
    TRANSFERS = auto()
    """Once, for a job that has ended or was stopped, also by a fault that a bad transfer may have caused."""
    NON_FINITE = auto()
    """Also after a fault, since a NaN may explain a later crash."""
    OPTIMIZER = auto()
    """For a misused optimizer. This and the next two stages run on every refresh, so they must be quick."""
    DRIFT = auto()
    """Given the first `Drift` between replicas. Only the first rule that answers counts."""
    DATA = auto()
    """For anything else that is wrong with a job that is still training, such as its data."""
    ISOLATION = auto()
    """For ranks that do not work together at all, if no other silent bug was found."""
    SLOW = auto()
    """For lost time. For a job with no error: now and then while it runs, and once it has ended."""
    VERIFY = auto()
    """Under `verify`, given each step as `Compared` with one process. Only the first rule that answers counts."""

    @property
    def first_answer_only(self) -> bool:
        return self in (Stage.EXCEPTION, Stage.GROUPS, Stage.DIVERGENCE, Stage.STALL, Stage.DRIFT)


@dataclass(frozen=True)
class Rule:
    id: str
    family: Family
    stage: Stage
    help: str
    severity: Severity
    order: int
    title: str
    panel: str
    check: Callable[[Any], Any]


RULES: list[Rule] = []


def rule(
    id: str,
    family: Family,
    stage: Stage,
    help: str,
    *,
    severity: Severity | None = None,
    order: int = 50,
    title: str = "",
    panel: str = "",
) -> Callable[[Check], Check]:
    """Declare a rule. The function returns an `Explanation` or None, or yields several.

    Args:
        id: the finding's `rule`. Several functions may share one.
        help: what happened, in a sentence or two, for docs/findings.md.
        severity: by default "warning" for the family "silent", "info" for "slow", and otherwise "error".
        order: the rules of a stage run from low to high, and with equal numbers in the order of their file.
        title: the word that begins the finding's text, if not the usual one for its family and severity.
        panel: the dashboard tab that holds the evidence, if not the usual one for its family.
    """

    def declare(check: Check) -> Check:
        level = severity or _SEVERITIES.get(family, "error")
        RULES.append(Rule(id, family, stage, help, level, order, title or usual_title(family, level), panel, check))
        RULES.sort(key=lambda each: each.order)
        return check

    return declare


def usual_title(family: Family, severity: Severity) -> str:
    return {"warning": "Warning", "info": "Note"}.get(severity) or _TITLES.get(family, "Hang")


def declaration(id: str, severity: Severity) -> Rule | None:
    """Return the rule behind a finding."""
    return next((each for each in RULES if (each.id, each.severity) == (id, severity)), None)
