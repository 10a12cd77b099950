"""Turns the runs of `verify` into findings, and says what was compared."""

from collections.abc import Iterator
from dataclasses import replace

from distdebug.diagnose.findings import Finding, quoting
from distdebug.diagnose.pipeline import first_answer
from distdebug.diagnose.reference import Compared
from distdebug.diagnose.registry import Stage
from distdebug.diagnose.rules.verify_gradients import is_compensated
from distdebug.recording import traces
from distdebug.recording.events import Frame
from distdebug.text.words import count, listing
from distdebug.verification.runs import Run, Runs


def findings(runs: Runs) -> list[Finding]:
    """Return the first difference, or else the first doubt. There are none if the job and the reference agree."""
    steps = [step for reference in runs.references for step in runs.compared(reference)]
    found = [finding for step in steps for finding in first_answer(Stage.VERIFY, step)]
    errors = [finding for finding in found if finding.severity == "error"]
    return [*errors, *found, *_unfinished(runs)][:1]


def _unfinished(runs: Runs) -> Iterator[Finding]:
    job = runs.job
    ranks = list(range(len(job.ranks)))

    def doubt(summary: str, why: str, hint: str, line: Frame | None = None) -> Finding:
        it = quoting(ranks, f"cannot tell: {summary}.", why, hint, [line])
        return Finding("silent", "cannot-verify", "warning", ranks, it.summary, it.evidence, it.hint, it.locations)

    for ending in (run.ending for run in (job, *runs.references) if run.ending and run.ending.cause == "limit"):
        yield doubt(
            ending.detail, "", "`distdebug run` still checks that the ranks agree with each other.", ending.line
        )
    if not job.steps and job.ending and job.ending.cause == "save":
        why = "It was stopped there, so that it could not overwrite a checkpoint."
        yield doubt("the job saves before its first optimizer step", why, "turn saving off.", job.stopped_at)
    if not job.steps:
        idle = "no rank took" if not any(rank.steps for rank in job.ranks) else "some ranks never took"
        why = "verify compares what the `step` of a torch.optim.Optimizer is given, and what it does."
        yield doubt(f"{idle} an optimizer step", why, "run it on a program that trains.", job.stopped_at)
    for reference in runs.references:
        if reference.has_failed:
            yield _failure(reference, doubt("the program does not run as one process with a larger batch", "", ""))
        elif reference.steps < job.steps:
            yield doubt(
                f"one process took only {reference.steps} of the job's {count(job.steps, 'optimizer step')}",
                "Those agree." * bool(reference.steps),
                "have the program take the same steps on any number of ranks.",
                reference.stopped_at,
            )


def _failure(reference: Run, doubt: Finding) -> Finding:
    hint = "take the number of devices from WORLD_SIZE, which may be 1, and the batch's size from the batch itself."
    for cause in reference.report.findings[:1]:
        doubt = replace(
            doubt, evidence=f"As one process, {cause.summary}\n\n{cause.evidence}", locations=cause.locations
        )
    return replace(doubt, hint=hint)


def agreement(runs: Runs) -> str:
    steps = runs.compared(runs.references[0])
    parameters = {name for step in steps for name in step.own.parameters}
    gradients = max((step.unclipped.by_name and _worst(step)) or 0.0 for step in steps)
    updates = max(step.updates.worst for step in steps)
    return (
        f"The job trains what one process would, in its first {count(max(it.own.number for it in steps), 'step')}. "
        f"For {count(len(parameters), 'parameter')}, the gradients {_closeness(gradients)} and the updates "
        f"{_closeness(updates)}. A relative error of up to {max(it.tolerance for it in steps):.0e} counts as rounding."
    )


def _closeness(error: float) -> str:
    return f"agree to {error:.0e}" if error else "are equal"


def _worst(step: Compared) -> float:
    factor = step.gradients.factor if is_compensated(step) else None
    return max(gap.error(factor or 1.0) for gap in step.gradients.by_name.values())


def notes(runs: Runs, wanted: int) -> Iterator[str]:
    """Say what the comparison leaves out, and what it changed."""
    job = runs.job
    steps = [step for reference in runs.references[:1] for step in runs.compared(reference)]
    if not steps:
        return
    first = steps[0]
    if any(len(step.first.losses) > 1 for step in steps):
        if len(runs.references) > 1:
            yield "The accumulated gradients were also compared with those of all a step's samples in one batch."
        elif not traces.accumulates(job.ranks[0]):
            yield "A step has several backwards, but not a batch for each, so a mistake in their sum may not show."
    if first.replicas == 1 and not first.is_split:
        yield "All ranks had the same batch, so the reference had it once."
    if scaling := next(filter(None, (step.rate_scaling for step in steps)), None):
        undone = ", which undoes the scale of its gradients" * is_compensated(first)
        yield f"The job's learning rate is {scaling:.3g} times that of one process{undone}. That is taken as meant."
    if calls := next((it.own.scheduler_steps for it in steps if it.own.scheduler_steps == len(it.own.losses) > 1), 0):
        yield (
            f"The scheduler steps {calls} times for each optimizer step, also in one process. That is right only if "
            "its length counts micro-batches."
        )
    if overwritten := sorted({path for rank in job.ranks for path in rank.overwritten}):
        yield f"Before it trained, the program overwrote or deleted {listing(overwritten)}, last as one process."
    if untrained := job.ranks[0].untrained:
        yield f"Not compared: {count(untrained, 'parameter')} that no optimizer stepped."
    if job.ending and job.ending.cause == "save":
        where = f" at {job.ending.line.place}" if job.ending.line else ""
        yield f"The job was stopped after {count(job.steps, 'step')}, because it was about to write a file{where}."
    elif not job.ending:
        yield f"The program ended after {count(job.steps, 'optimizer step')} of the {wanted} that were asked for."
    if turned_off := sorted(
        {what for run in (job, *runs.references) for rank in run.ranks for what in rank.turned_off}
    ):
        yield f"Turned off in both runs, to compare them: {listing(turned_off)}."
