"""Runs the rules stage by stage, root cause first. A rule that raises becomes a note, and the others still run."""

import pkgutil
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from distdebug.diagnose import rules
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import find_divergence
from distdebug.diagnose.drift import find_drift
from distdebug.diagnose.failure import find_failures
from distdebug.diagnose.findings import Explanation, Finding
from distdebug.diagnose.pacing import Paced
from distdebug.diagnose.registry import RULES, Rule, Stage

for _module in pkgutil.iter_modules(rules.__path__):
    import_module(f"{rules.__name__}.{_module.name}")


class Pipeline:
    def __init__(self, job: Analysis, paced: Paced) -> None:
        self._job = job
        self._paced = paced
        self.notes: list[str] = []

    def run(self) -> list[Finding]:
        job, stage = self._job, self._stage
        # Waits that follow from a crash, or from another hang, are not findings of their own.
        findings = (
            stage(Stage.SETUP)
            or sorted(stage(Stage.EXCEPTION, find_failures) + stage(Stage.EXIT), key=self._first_end)
            or stage(Stage.GROUPS)
            or stage(Stage.DIVERGENCE, find_divergence)
            or stage(Stage.STALL)
            or (stage(Stage.FINISHED) if job.settled else [])
        )
        findings += stage(Stage.TRANSFERS) if job.over else []
        healthy = not any(finding.severity == "error" for finding in findings)
        silent = stage(Stage.NON_FINITE)
        if healthy and not silent:  # after a NaN there is nothing left to compare
            silent = stage(Stage.OPTIMIZER) + stage(Stage.DRIFT, find_drift) + stage(Stage.DATA)
            silent = silent or stage(Stage.ISOLATION)
        return stage(Stage.RECOVERY) + findings + silent + (self._slow() if healthy else [])

    def _slow(self) -> list[Finding]:
        if self._job.over:
            return self._stage(Stage.SLOW)
        return self._paced.findings(self._job.recording.run.run, lambda: self._stage(Stage.SLOW))

    def _first_end(self, finding: Finding) -> float:
        ranks = [self._job.ranks[number] for number in finding.ranks]
        return min(((rank.run.outcome or rank.exited or self._job.recording.run).t for rank in ranks), default=0.0)

    def _stage(self, stage: Stage, find: Callable[[Analysis], Iterable[Any]] = lambda job: [job]) -> list[Finding]:
        subjects = self._guarded(f"The {stage.name.lower()} rules", lambda: list(find(self._job)))
        findings = [finding for subject in subjects for finding in self._ask(stage, subject)]
        return [finding for index, finding in enumerate(findings) if finding not in findings[:index]]

    def _ask(self, stage: Stage, subject: Any) -> list[Finding]:
        answers: list[tuple[int, list[Finding]]] = []
        for rule in (rule for rule in RULES if rule.stage is stage):
            if stage.first_answer_only and any(order <= rule.order for order, _ in answers):
                break
            answers += self._guarded(f"The rule `{rule.id}`", _answer, rule, subject)
        if stage.first_answer_only:
            answers = sorted(answers, key=lambda answer: answer[0])[:1]
        return [finding for _, findings in answers for finding in findings]

    def _guarded(self, what: str, function: Callable[..., list[Any]], *args: Any) -> list[Any]:
        try:
            return function(*args)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self.notes.append(f"{what} failed inside distdebug, so a fault may be missing from this report ({cause}).")
            return []


def first_answer(stage: Stage, subject: Any) -> list[Finding]:
    """Ask a stage's rules about something other than a recording."""
    answers = (answer for rule in RULES if rule.stage is stage for _, answer in _answer(rule, subject))
    return next(answers, [])


def _answer(rule: Rule, subject: Any) -> list[tuple[int, list[Finding]]]:
    result = rule.check(subject)
    found = [result] if isinstance(result, Explanation) else list(result or ())
    findings = [
        Finding(
            it.family or rule.family, rule.id, rule.severity, it.ranks, it.summary, it.evidence, it.hint, it.locations
        )
        for it in found
    ]
    return [(found[0].order or rule.order, findings)] if found else []
