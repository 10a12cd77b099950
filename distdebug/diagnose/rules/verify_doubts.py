"""Why a difference from one process may be no fault of the job. These rules are asked before those that name causes."""

import ast
import math
from itertools import accumulate

from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.reference import Compared
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.traces import has_loader
from distdebug.text import syntax
from distdebug.text.words import who


@rule(
    "cannot-verify",
    "silent",
    Stage.VERIFY,
    "`verify` cannot tell whether the job trains what one process would, and says why.",
    order=0,
)
def cannot_verify(step: Compared) -> Explanation | None:
    if not step.is_finite:
        return step.explain(
            f"cannot tell: {step.when} a gradient or a weight is NaN or infinite.",
            "Such values cannot be compared.",
            "`distdebug run` finds where a NaN begins.",
        )
    if not (step.gradients.differing or step.unclipped.differing):
        return _schedule_by_dataset(step) or _schedule_in_other_units(step)
    if step.unclipped.factor is not None:  # neither chance nor other inputs give an exact multiple
        return _constant_batch_size(step)
    return _apart(step) or _other_inputs(step) or _other_path(step) or _random(step) or _split_by_hand(step)


def _apart(step: Compared) -> Explanation | None:
    if not (apart := step.own.apart):
        return None
    first, last = next(iter(apart.values()))
    return step.explain(
        f"cannot tell: {step.when} {who(first)} and {who(last)} have different weights for {step.named(list(apart))}.",
        "One process has one set of weights, so it cannot stand for ranks that each have their own.",
        "if they are meant to be replicas, build the model from one seed, or wrap it in DDP, which copies rank 0's.",
        "forward",
    )


def _other_inputs(step: Compared) -> Explanation | None:
    if step.has_same_inputs:
        return None
    if not has_loader(step.job[0]):
        why = "No DataLoader feeds the model, and run as one process, the program does not take all the ranks' samples."
        hint = "read the data with a DataLoader, or have each rank take its part of one batch."
    elif not all(map(has_loader, step.job)):
        why = "Only some ranks read the DataLoader, and hand batches to the others."
        hint = "have every rank read its own. In Accelerate, set `dispatch_batches=False` while you verify."
    elif len(step.own.losses) != len(step.first.losses):
        why = f"A rank ran {len(step.first.losses)} backwards for this step, and one process {len(step.own.losses)}."
        hint = "use the same number of accumulation steps for any number of ranks, while you verify."
    else:
        why = "Something between the DataLoader and the model depends on the rank, on chance or on the whole batch."
        hint = "move that into the dataset, or turn it off while you verify."
    summary = f"cannot tell: {step.when} one process gave the model other inputs than the ranks did together."
    return step.explain(summary, why, hint, "forward")


def _other_path(step: Compared) -> Explanation | None:
    gaps = step.gradients.by_name.items()
    if not (unused := [name for name, gap in gaps if gap.distance() and not gap.norm]):
        return None
    return step.explain(
        f"cannot tell: {step.when} the job trains {step.named(unused)}, which one process did not use.",
        "The ranks take different ways through the model, as with a task for each batch. One batch can take only one.",
        "have all ranks take the same way in a step, while you verify.",
        "forward",
    )


def _random(step: Compared) -> Explanation | None:
    steps = [step.own, *step.theirs]
    if not any(each.random for each in steps) or len({each.rng for each in steps}) == 1:
        return None
    if all(each.random != "forward" for each in steps) and step.has_equal_inputs:
        return None
    return step.explain(
        f"cannot tell: {step.when} the gradients differ, but the step draws random numbers.",
        "distdebug turns dropout off, but this is another kind, and one process may not have drawn the same.",
        "turn the noise or the sampling off while you verify.",
        "forward",
    )


def _split_by_hand(step: Compared) -> Explanation | None:
    if not step.own.guessed or step.has_same_loss:
        return None
    return step.explain(
        f"cannot tell: the ranks each hold a part of {step.named(step.own.guessed)}, and with the parts joined in "
        "rank order, one process computes another loss.",
        "Either the split forward is wrong, or the parts belong together in another order.",
        "make each weight whole from one seed and then slice it, which shows distdebug how the parts fit.",
        "forward",
    )


def _constant_batch_size(step: Compared) -> Explanation | None:
    """One process with a larger batch would also have had a larger number in its source."""
    if not (step.first.losses and step.own.losses):
        return None
    loss, own = step.first.losses[0], step.own.losses[0]
    if not (loss.summed and loss.factor and loss.factor == own.factor and step.first.fetched == step.own.fetched):
        return None
    k = len(step.first.losses)
    sizes = (step.first.fetched, step.first.fetched / k, loss.elements, loss.elements * k)
    is_mean = any(math.isclose(1 / loss.factor, size) for size in sizes)
    if not is_mean or not math.isclose((step.unclipped.factor or 0) * step.replicas, 1, rel_tol=step.tolerance):
        return None
    return step.explain(
        f"cannot tell: the loss is a sum divided by the constant {1 / loss.factor:g}, which is one rank's batch.",
        f"The reference has {step.replicas} times the samples and the same constant. Apart from that factor, the "
        "gradients are equal.",
        "divide by the length of the batch itself, or take a mean.",
        "loss",
    )


def _schedule_by_dataset(step: Compared) -> Explanation | None:
    """The reference is told the job's `len(loader)`, but a program may work its number of steps out for itself."""
    if step.has_same_rates or step.rate_scaling or step.first.scheduler_steps != step.own.scheduler_steps:
        return None
    knows_batch = step.own.fetched > step.first.fetched
    if knows_batch or step.job[0].asked_lengths or not any(map(_divides_a_length, step.sources)):
        return None
    theirs, ours = step.rates()[0]
    return step.explain(
        f"cannot tell: {step.when} the learning rate is {theirs:.4g}, and {ours:.4g} in one process.",
        "The schedule depends on the number of ranks. That is right if the program counts its steps as the dataset's "
        "length over all the ranks' batch, which it cannot know to be as large in the reference. The gradients agree.",
        "size the schedule from `len(loader)`.",
        step.job[0].scheduler,
        "schedule",
    )


def _schedule_in_other_units(step: Compared) -> Explanation | None:
    """Under Accelerate, a schedule that is sized from the whole loader is right to step once for each rank."""
    job, counted = step.job[0], step.first.scheduler_steps > step.own.scheduler_steps
    if step.has_same_rates or step.rate_scaling or not counted or job.asked_lengths <= set(job.lengths.values()):
        return None
    calls = sum(each.scheduler_steps for each in job.steps[: step.index + 1])
    reference = step.reference.steps
    for own_calls, own in zip(accumulate(each.scheduler_steps for each in reference), reference, strict=True):
        if own_calls == calls and own.settings == step.first.settings:  # the same schedule, only faster
            return None
    theirs, ours = step.rates()[0]
    return step.explain(
        f"cannot tell: {step.when} the learning rate is {theirs:.4g}, and {ours:.4g} in one process.",
        "The job's schedule is longer and is stepped more often, which comes to the same but for rounding, as of a "
        "warm-up to whole steps. The gradients agree.",
        "make the warm-up's length a multiple of the number of ranks, while you verify.",
        job.scheduler,
        "step",
    )


def _divides_a_length(source: str) -> bool:
    nodes = ast.walk(syntax.parse(source))
    dividends = (it.left for it in nodes if isinstance(it, ast.BinOp) and isinstance(it.op, (ast.Div, ast.FloorDiv)))
    calls = (it for each in dividends for it in ast.walk(each) if isinstance(it, ast.Call))
    return any(isinstance(call.func, ast.Name) and call.func.id == "len" for call in calls)
