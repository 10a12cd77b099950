"""The report that `verify` returns, with its picture and its repro notebook."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from distdebug.diagnose.reference import Compared
from distdebug.errors import UsageError
from distdebug.export import notebook, rerun
from distdebug.export.compared import ComparisonReport, Copy
from distdebug.options import Options, positive
from distdebug.rank import protocol as p
from distdebug.text.words import paragraphs
from distdebug.verification import verdict
from distdebug.verification.runs import Runs, run_all
from distdebug.views import report
from distdebug.views.markdown import inline

_MOST_STEPS = 1_000


def verify(
    options: Options, target: p.Target, name: str, steps: int, announce: Callable[[str], None] = lambda text: None
) -> ComparisonReport:
    steps = positive("steps", steps, _MOST_STEPS)
    if options.nproc < 2:
        raise UsageError("verify compares several ranks with one process, so it needs at least 2.")
    if options.pause_on:
        raise UsageError("verify does not pause: use launch to step through a job.")
    assert not isinstance(target, p.Cell)
    runs = run_all(options, target, name, steps, announce)
    job, recording = runs.job, runs.job.session.recording
    own = [finding for finding in job.report.findings if finding.severity != "info"]
    if job.has_failed:
        found, notes = own, [*job.report.notes, "Nothing was compared, because the job did not get through its steps."]
    else:
        found, notes = verdict.findings(runs), list(verdict.notes(runs, steps))
        if not found:
            notes.insert(0, verdict.agreement(runs))
        # What the ranks show by themselves may be the reason that verify cannot tell.
        found = [*found, *own] if found and found[0].severity == "error" else [*own, *found]
    return ComparisonReport(
        job.report.status if job.has_failed else "ok",
        found,
        notes=notes,
        simulated_gpus=options.simulate_gpus,
        _preface=paragraphs(f"{report.title(recording)} against one process, recorded in {job.session.location}"),
        _heading="A distributed job against one process",
        _sessions=[job.session],
        _draw=partial(_draw, shown) if (shown := _shown(runs)) else None,
        _cells=partial(_cells, steps),
    )


def _shown(runs: Runs) -> list[Compared]:
    """Choose the reference that shows a difference, if one does."""
    every = [runs.compared(reference) for reference in runs.references]
    differing = (steps for steps in every if any(step.gradients.differing for step in steps))
    return next(differing, every[0] if every else [])


def _draw(steps: list[Compared]) -> Any:
    from distdebug.verification.picture import draw  # here, because matplotlib is slow to import

    return draw(steps)


def _cells(steps: int, copies: list[Copy]) -> Iterator[notebook.Cell]:
    yield notebook.markdown_cell("## Run it again", "These cells run the job's code, so read them first.")
    for cell in rerun.verifying(copies[0].contents, steps):
        yield from [notebook.markdown_cell(f"{inline(cell.origin)}{cell.remark}")] * bool(cell.origin)
        yield notebook.code_cell(cell.code)
