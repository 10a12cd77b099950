"""Parameters that should be equal on the ranks are not, and why."""

import ast
from bisect import bisect_right
from collections.abc import Iterator

from distdebug.diagnose import parallelism
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.drifts import Drift, first_drift
from distdebug.diagnose.findings import Finding, silent
from distdebug.recording import events as ev
from distdebug.recording.purposes import DDP_GRADIENTS
from distdebug.text import syntax
from distdebug.text.words import capital, count, ordinal, who

_EDITS = (
    r"load_state_dict\(|reset_parameters\(|\.(weight|bias|data)(\[.*\])? [-+*/]?= |Embedding\w*\(.*max_norm="
    r"|(?<!grad|norm|alue)(?<!_)_\("
)
_GRADIENT_EDITS = r"clip_grad|\.grad\b.*(= |_\()"
_CALL_THE_WRAPPER = "call the DDP wrapper for every forward that is trained on, and keep `.module` for evaluation."
_MOST_STEPS = 5_000
_Cause = tuple[str, str, str, list[ev.Frame | None]]
"""The rule, why, what to try, and the lines."""


def find(job: Analysis) -> Iterator[Finding]:
    if drift := first_drift(job):
        yield _finding(job, drift)


def _finding(job: Analysis, drift: Drift) -> Finding:
    sides = drift.split
    tie = len(sides[-1][0]) == len(sides[-2][0])
    odd = sorted(rank for ranks, _ in (sides if tie else sides[:-1]) for rank in ranks)
    between = f"between {who(odd)}" if tie else f"on {who(odd)} from {who(sides[-1][0])}"
    equal = max((step for step in drift.trail.steps if step < drift.step), default=0)
    when = f"{'before' if drift.differed_before else 'after'} the {ordinal(drift.step)} step"
    when += f" (it was equal after the {ordinal(equal)})" if equal and drift.differed_before else ""
    others = sum(drift.step in steps for steps in drift.trail.differing.values()) - 1
    cause = _unsynced(drift) or _unreduced(drift) or _never_called(job, drift)
    rule, why, hint, lines = cause or _stepped_apart(job, drift)
    return silent(
        rule,
        odd,
        f"the replicas have drifted apart: `{drift.replica.name}` differs {between} {when}.",
        why + (f" {capital(count(others, 'more parameter'))} differed by then." if others else ""),
        hint,
        [*lines, innermost(drift.stack(drift.own.site))],
    )


def _unsynced(drift: Drift) -> _Cause | None:
    """Nothing was ever going to keep it equal."""
    stack = drift.stack(drift.replica.site)
    match drift.replica.sync:
        case "added":
            return (
                "added-after-wrapping",
                "It was put into the model after DDP had wrapped it, and DDP reduces only the parameters it saw then.",
                "finish changing the model before you wrap it, or wrap it again.",
                [innermost(stack)],
            )
        case "frozen":
            return (
                "unfrozen-after-wrapping",
                f"It was frozen when DDP wrapped the model{at(stack)}, so DDP never reduces its gradient.",
                "wrap the model in DDP again after you unfreeze it.",
                [innermost(stack)],
            )
        case "outside" if not parallelism.data_parallel_groups(drift.first):
            return (
                "outside-ddp",
                "A DistributedSampler splits the data, but no gradients are averaged between the ranks, so each trains "
                "a model of its own on its part.",
                "wrap the model, as in `model = DistributedDataParallel(model)`, and call the wrapper.",
                [innermost(drift.stack(drift.trail.watched[drift.first.number].site))],
            )
        case "outside":
            return (
                "outside-ddp",
                "It began equal on these ranks and is in the optimizer, but in no DDP or FSDP model, so each rank "
                "trains its own copy.",
                "make it part of the model that is wrapped, or wrap it too.",
                [innermost(drift.stack(drift.trail.watched[drift.first.number].site))],
            )
        case "by hand" if drift.step == 1 and drift.differed_before:
            return (
                "different-start",
                "Its gradient is all-reduced, but the ranks did not start from the same values. DDP copies rank 0's "
                "parameters to the others; fully_shard and your own all_reduce do not.",
                "build the model from one seed on all ranks, or broadcast the parameters from rank 0 before training.",
                [innermost(drift.stack(drift.trail.watched[drift.first.number].site))],
            )
    return None


def _unreduced(drift: Drift) -> _Cause | None:
    forward = innermost(drift.stack(drift.own.forward))
    if drift.own.unreduced == "bypass":
        return (
            "forward-bypasses-ddp",
            "The forward called the model inside DDP (`.module`), not DDP itself, so no gradients were reduced.",
            _CALL_THE_WRAPPER,
            [forward, *(caller for caller in reversed(drift.stack(drift.own.forward)) if ".module" in caller.code)],
        )
    if drift.own.unreduced == "no_sync":
        return (
            "step-under-no-sync",
            "Every forward of that step ran under no_sync, so the optimizer used each rank's own gradients.",
            "run the last micro-batch before each step outside no_sync, also in a short last group of an epoch.",
            [forward],
        )
    return None


def _never_called(job: Analysis, drift: Drift) -> _Cause | None:
    """The steps show a bypass that the rank did not notice: in compiled code, in a method, or beside another DDP."""
    rank, own = drift.first, drift.own
    if drift.replica.sync != "reduced" or drift.differed_before:
        return None
    if len(drift.sides(lambda prints: prints.gradients[drift.index])) < 2:
        return None
    steps = rank.run.steps[: bisect_right(rank.run.steps, own.t, key=lambda step: step.t)][-_MOST_STEPS:]
    backward = max((step.t for step in steps if step.kind == "backward"), default=None)
    if backward is None:
        return None
    began = max((step.t for step in steps if step.kind == "optimizer" and step.t < backward), default=0.0)
    forwards = [step for step in steps if step.kind == "forward" and step.grad]
    reduced = any(began < op.start < own.t and op.call.purpose == DDP_GRADIENTS for op in rank.run.ops)
    if not reduced and not any(step.wrapper and step.t > began for step in forwards):
        return (
            "forward-bypasses-ddp",
            "The DDP wrapper was not called in that step, so no gradients were reduced. The forward went to the model "
            "inside it: through `.module`, one of its methods, or a torch.compile of it.",
            "call the wrapper itself for every forward that is trained on, and give torch.compile the wrapper.",
            [innermost(drift.stack(step.site)) for step in forwards[-1:] if step.t > began],
        )
    ours = [step.t for step in steps if step.kind == "optimizer" and step.site == own.site and step.t < backward]
    bare = (innermost(drift.stack(it.site)) for it in forwards if not it.wrapper and it.t > max(ours, default=0.0))
    lines = [line for line in bare if line and ".module" in line.code]
    edits = job.lines_matching(drift.stack(own.site), _GRADIENT_EDITS)
    if not lines or any(_is_conditional(job, line) for line in edits):
        return None
    why = "The ranks had different gradients for it, and a forward of that step went through `.module`, not DDP."
    return "forward-bypasses-ddp", why, _CALL_THE_WRAPPER, [*lines[:2]]


def _stepped_apart(job: Analysis, drift: Drift) -> _Cause:
    stack = drift.stack(drift.own.site)

    def suspects(pattern: str) -> list[ev.Frame | None]:
        """Those under an `if` first, since only some ranks may have run them."""
        lines = job.lines_matching(stack, pattern)
        return [*([line for line in lines if _is_conditional(job, line)] or lines)[:2]]

    if len(rates := drift.sides(lambda prints: prints.rates)) > 1:
        told = "; ".join(f"{', '.join(f'{r:g}' for r in it.rates[:3])} on {who(ranks)}" for ranks, it in rates[:4])
        return (
            "different-learning-rates",
            f"The learning rates differ: {told}.",
            "step the scheduler on every rank. If it follows a metric, all_reduce the metric first.",
            suspects(r"(?i)(sched|plateau|lr)\w*\.step\(|\['lr'\] .?= "),
        )
    if len(counts := drift.sides(lambda prints: prints.backwards)) > 1:
        told = "; ".join(f"{count(it.backwards, 'backward')} on {who(ranks)}" for ranks, it in counts[:4])
        return (
            "skipped-step",
            f"That step came after {told}, so some ranks skipped a step that the others took.",
            "all_reduce the decision to skip, so that all ranks step or none does.",
            [],
        )
    if drift.differed_before:
        lines = suspects(_EDITS)
        first = next(iter(lines), None)
        return (
            "edited-in-place",
            "Something outside the optimizer's step changed it" + (f", perhaps at {first.place}." if first else "."),
            "make the same change on every rank, from the same values, or broadcast the result.",
            lines,
        )
    if len(drift.sides(lambda prints: prints.gradients[drift.index])) > 1:
        return (
            "different-gradients",
            "It was equal before that step, but the ranks gave the optimizer different gradients for it.",
            "clip, scale or add to gradients in the same way on every rank, and only after they have been reduced.",
            suspects(_GRADIENT_EDITS),
        )
    return (
        "different-optimizers",
        "It and its gradient were equal before that step, so the optimizers' settings or states differ.",
        "give every rank's optimizer the same settings, and load its state on all of them.",
        suspects(r"opt\w*\.load_state_dict\("),
    )


def _is_conditional(job: Analysis, line: ev.Frame) -> bool:
    nodes = syntax.enclosing(job.recording.sources.get(line.file, ""), line.line)
    return any(isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test) for node in nodes)
