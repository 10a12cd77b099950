"""A NaN or Inf reached the weights."""

import ast

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import ordinal, who

_EXACTLY = 'silent_checks="every-step" checks every output, and names the module.'


@rule(
    "non-finite",
    "silent",
    Stage.NON_FINITE,
    "A NaN or Inf reached the weights. Names the rank, the step, and the input, module, loss or gradient in which it "
    "first appeared.",
)
def non_finite(job: Analysis) -> Explanation | None:
    seen = job.recording.checks.nonfinite
    if not seen:
        return None
    if any(event.microbatch for event in seen.values()):  # a stage passes it on within the step
        earliest = min(event.flow_order for event in seen.values())
        seen = {rank: event for rank, event in seen.items() if event.flow_order == earliest}
    first = min((event.step, event.moment) for event in seen.values())
    ranks = sorted(rank for rank, event in seen.items() if (event.step, event.moment) == first)
    # A collective in the forward spreads it within the step, and then the rank with the bad input is the source.
    ranks = [rank for rank in ranks if seen[rank].where == "input"] or ranks
    if positions := [it for rank in ranks if (it := seen[rank].position) is not None]:
        ranks = [rank for rank in ranks if seen[rank].position == min(positions)]
    event, sites = seen[ranks[0]], job.ranks[ranks[0]].sites
    lost = {*job.recording.damage.ranks, *job.recording.unrecorded} - set(job.recording.checks.nonfinite)
    if lost and (event.where == "weights" or event.microbatch or positions):  # it may have come from another rank
        return quoting(
            [],
            f"{event.value} had reached {who(ranks)} by the {ordinal(event.step)} step.",
            f"Where it began may be in the records of {who(lost)}, which are missing or incomplete.",
            "copy all of the recording's files again, or run the job again.",
            [],
        )
    if event.microbatch:
        return _in_pipeline(job, ranks, event, event.microbatch)
    backward, forward = innermost(sites[event.site]), innermost(sites.get(event.forward or 0, ()))
    loss = _loss_line(job, backward) if backward else []
    place, why, hint = _origin(event)
    if len(ranks) == len(job.ranks) > 1 and event.step > 1 and event.where in ("module", "loss"):
        hint = f"it came on all ranks at once, as when training diverges, so lower the learning rate. Or {hint}"
    emptied = job.source.search(sites[event.site], lambda statement: "to_empty" in statement.calls)
    if emptied and event.step == 1 and event.where == "module":
        hint += " After to_empty(), also check that every weight and buffer was initialised."
    is_reduced = event.reduced and not positions and len(ranks) < len(job.ranks)
    spread = ", and the reduction of gradients passes it to every rank" * is_reduced
    harm = "" if event.where == "weights" else f"After the optimizer's step `{event.parameter}` was not finite{spread}."
    return quoting(
        ranks,
        f"{event.value} first appeared on {who(ranks)}, in the {ordinal(event.step)} step, {place}.",
        f"{why} {harm}".strip(),
        hint,
        [forward, *loss, backward] if event.where in ("input", "module") else [*loss, backward, forward],
    )


def _in_pipeline(job: Analysis, ranks: list[int], event: ev.NonFinite, microbatch: ev.Microbatch) -> Explanation:
    place, why, hint = _origin(event)
    stage, direction = microbatch.stage, "forward"
    if microbatch.direction != "forward":  # it came in the gradient from the next stage, which had none in its own
        stage, direction, place = stage + 1, "backward", f"in the gradient that it sent to stage {stage}"
        steps = (job.ranks[rank].run.last(ev.PipelineStep) for rank in ranks)
        ranks = sorted({step.ranks[stage] for step in steps if step})
    step = job.ranks[ranks[0]].run.last(ev.PipelineStep)
    return quoting(
        ranks,
        f"{event.value} first appeared in stage {stage} ({who(ranks)}), in the {ordinal(event.step)} step, in the "
        f"{direction} of microbatch {microbatch.index}, {place}.",
        f"{why} Activations and gradients carry it to the other stages, and it reached the weights.".strip(),
        hint,
        [innermost(job.ranks[ranks[0]].sites[step.site])] if step else [],
    )


def _loss_line(job: Analysis, backward: ev.Frame) -> list[ev.Frame]:
    """Return the line that computed the loss, as in `loss.backward()` or `accelerator.backward(loss)`."""
    nodes = job.source.statement(backward).nodes
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "backward")
    names = [node for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)]
    return job.source.last_assignment(backward, max(names, key=lambda it: it.col_offset).id) if names else []


def _origin(event: ev.NonFinite) -> tuple[str, str, str]:
    """Say where the value first appeared, what was still finite then, and what to try."""
    name = f"`{event.name}`" if event.name else "the model"
    match event.where:
        case "input":
            return f"in the input {name}", "", "look at that batch, and at any division that normalises it."
        case "module":
            return (
                f"in {'' if event.exact else 'or just before '}{name}",
                "The model's inputs and weights were finite.",
                f"look there for {'an overflow in float16, ' * event.float16}a division by 0, a log or sqrt of 0 or "
                f"less, or a softmax over a fully masked row. {'' if event.exact else _EXACTLY}".strip(),
            )
        case "loss":
            return (
                "in the loss",
                "The model's output was still finite.",
                "look for a mean over nothing (0/0, as when every target is masked), a log of 0, or a bad target.",
            )
        case "gradient":
            return (
                f"in the backward{f', at the gradient of {name}' if event.name else ''}",
                "The loss was finite.",
                "look for sqrt, norm, pow or acos at the edge of its range, or torch.where over a branch that is not "
                "finite. torch.autograd.set_detect_anomaly(True) names the op.",
            )
        case "weights":
            eps = " (Adam's default eps is 0 in float16)" * event.float16
            return (
                f"in the parameter {name}",
                "It was so before this step's forward, and no earlier loss or sampled gradient showed it.",
                f"check the optimizer's settings{eps}, and what else writes to it.",
            )
    return "in or before the loss", "", f"run it again: {_EXACTLY}"
