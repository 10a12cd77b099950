"""The report of `diff`: a comparison, or the reason why there can be none, and its repro notebook."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from distdebug.diagnose.findings import Finding
from distdebug.diffing import runs
from distdebug.diffing.alignment import Alignment, align
from distdebug.diffing.comparison import Comparison, compare, notes
from distdebug.diffing.runs import Run
from distdebug.export import rerun
from distdebug.export.compared import ComparisonReport, Copy
from distdebug.export.notebook import Cell, code_cell, markdown_cell, recording_cell
from distdebug.text.words import capital, count, listing, who
from distdebug.views.markdown import inline
from distdebug.views.session import Session

_NAMES = ("first", "second")
_ENDS = {"failed": "failed", "hung": "hung", "interrupted": "was interrupted", "paused": "is paused"}


def diff(first: Session, second: Session) -> ComparisonReport:
    sessions = (first, second)
    # Before the fingerprints are read, so that a run that is said to be over has written all of them.
    statuses = [session.report(with_results=False).status for session in sessions]
    both = [runs.read(session.folder, f"the {name} run") for session, name in zip(sessions, _NAMES, strict=True)]
    aligned = _aligned(*both)
    result = compare(aligned) if isinstance(aligned, Alignment) else None
    findings = [aligned] if isinstance(aligned, Finding) else list(result.findings if result else [])
    remarks = list(notes(result)) if result else []
    for run, status in zip(both, statuses, strict=True):
        remarks += [f"{capital(run.name)} {_ENDS[status]}: see its own report."] if status in _ENDS else []
        if losses := _losses(run):
            summary = f"The recording of {run.name} is incomplete, so some of its steps may not have been compared."
            findings.append(_warning(summary, "record it again.", " ".join(losses)))
        if status == "running":
            hint = "wait for it to end, as with job.wait(), and compare again."
            findings.append(_warning(f"{capital(run.name)} is still running, so this is only a part of it.", hint))
    if result and not findings:
        findings += _unseen_ranks(result)
    rounding = ", apart from rounding" if result and result.rounded else ""
    return ComparisonReport(
        "ok",
        findings,
        notes=remarks,
        simulated_gpus=max(run.recording.manifest.simulated_gpus for run in both),
        _preface="" if findings else f"No difference was found{rounding}.",
        _heading="Two runs, compared",
        _sessions=sessions,
        _draw=partial(_draw, result) if result else None,
        _cells=partial(_cells, is_reversed=bool(result and result.alignment.first is both[1])),
    )


def _warning(summary: str, hint: str, evidence: str = "") -> Finding:
    return Finding("silent", "cannot-compare", "warning", [], summary, evidence, hint, [])


def _aligned(first: Run, second: Run) -> Alignment | Finding:
    if empty := next((run for run in (first, second) if not run.steps), None):
        return _without_fingerprints(empty)
    if (ours := len(first.recording.ranks)) != (theirs := len(second.recording.ranks)):
        return _warning(
            f"The world sizes differ: the first run has {count(ours, 'rank')}, and the second {theirs}.",
            "record both with the same number of ranks.",
            "Each rank then has other batches and shards, so no fingerprint can be compared.",
        )
    alignment = align(first, second)
    if other := _other_model(alignment if alignment and alignment.steps else Alignment(first, second, 0)):
        return other
    if alignment is None:
        return _warning(
            "The runs cannot be aligned: neither begins with weights or data that the other is known to have had.",
            "compare a run with one that starts as it does, or that resumes from a checkpoint which it saved.",
            "A checkpoint was loaded, but not one that the other recording shows being saved.",
        )
    if not alignment.steps:
        first, second = alignment.first, alignment.second
        return _warning(
            f"{capital(second.name)} goes on after step {first.number(alignment.offset)} of {first.name}, and they "
            "have no later step in common.",
            f"let {first.name} go on for some steps after it saves. "
            'If it saves very often, use silent_checks="every-step".',
            f"The last fingerprint of {first.name} is of step {first.number(max(first.steps))}.",
        )
    return alignment


def _without_fingerprints(run: Run) -> Finding:
    recording, summary = run.recording, f"{capital(run.name)} has no fingerprints, so nothing was compared."
    configured = recording.provenance.configured
    if configured and configured.options.get("silent_checks") == "off":
        return _warning(summary, "record it again without that option.", 'It was recorded with silent_checks="off".')
    if _losses(run):
        return _warning(summary, "record it again.")
    if not any(step.kind == "optimizer" for rank in recording.ranks for step in rank.run.steps):
        why = (
            "No step of a torch.optim.Optimizer was seen in it. A GradScaler skips the steps whose gradients overflow, "
            "and a step under torch.compile cannot be seen."
        )
        return _warning(summary, "compare runs that train with an optimizer's step().", why)
    why = 'It was recorded by a release from before `diff`, or with silent_checks="off", or it steps within backward.'
    return _warning(summary, "record it again with this release and the default options.", why)


def _other_model(alignment: Alignment) -> Finding | None:
    """Several optimizers may train a model each, so the models differ only if no early update has the same one."""
    steps = list(alignment.steps.values())[:8]
    unpaired = [[pair.unpaired() for pair in pairs.values()] for pairs in steps]
    if not steps or not all(any(ours or theirs for ours, theirs in each) for each in unpaired):
        return None
    sides = next(each for each in unpaired[0] if any(each))
    only = (
        f"Only {run.name} has {listing([f'`{it.about.name}` {list(it.about.shape)}' for it in tensors], 3)}."
        for run, tensors in zip((alignment.first, alignment.second), sides, strict=True)
        if tensors
    )
    hint = "compare runs of one model, sharded in one way. Only the names of its parameters may differ."
    return _warning("The runs train different models, so they were not compared.", hint, " ".join(only))


def _losses(run: Run) -> list[str]:
    """Say in which ways a run may have lost fingerprints."""
    recording = run.recording
    failed = [text for _, text in recording.notices if text.startswith(("The fingerprints probe", "The resumes probe"))]
    damaged = [f"{name} has {count(n, 'damaged record')}." for name, n in recording.damaged.items()]
    if recording.damage.ranks:
        damaged.append(f"Some events of {who(recording.damage.ranks)} are lost.")
    return list(dict.fromkeys([*failed, *damaged]))


def _unseen_ranks(result: Comparison) -> Iterator[Finding]:
    alignment = result.alignment
    seen = {rank for pairs in alignment.steps.values() for rank in pairs}
    if unseen := set(range(len(alignment.first.recording.ranks))) - seen:
        summary = f"{capital(who(unseen, 'has', 'have'))} no step with a fingerprint in both runs. The others agree."
        yield _warning(summary, "record all nodes into one shared folder, or pass every node's folder to load.")


def _draw(result: Comparison) -> Any:
    from distdebug.diffing.picture import draw  # here, because matplotlib is slow to import

    return draw(result)


def _cells(copies: list[Copy], is_reversed: bool) -> Iterator[Cell]:
    """If the first run resumes the second, `is_reversed` makes the one that saves run before it."""
    advice = "With distdebug installed, these cells compare the two recordings. They run none of their code."
    yield markdown_cell("## The recordings", advice)
    yield from (recording_cell(f"{name}_run", copy.zipped) for name, copy in zip(_NAMES, copies, strict=True))
    yield code_cell("distdebug.diff(first_run, second_run)")
    if not all(copy.contents.recording.provenance.commands for copy in copies):
        return
    advice = "The cells from here on run both jobs' code, which may write checkpoints in this folder. Read them first."
    yield markdown_cell("## Run them again", advice)
    named = list(zip(_NAMES, copies, strict=True))
    for name, copy in reversed(named) if is_reversed else named:
        yield markdown_cell(f"### The {name} run")
        for each in rerun.cells(copy.contents):
            yield from [markdown_cell(f"{inline(each.origin)}{each.remark}")] * bool(each.origin)
            yield code_cell(each.code)
        yield code_cell(f"{name}_again = {rerun.Names.of(copy.contents).job}")
    yield code_cell("distdebug.diff(first_again, second_again)")
