"""Why a job's gradients differ from those of one process. Only the first rule that answers counts."""

import math
from functools import partial
from typing import Any

from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.reference import Compared, Gaps
from distdebug.diagnose.registry import Stage, rule
from distdebug.text.words import listing, who

cause = partial(rule, family="silent", stage=Stage.VERIFY, severity="error", title="Differs")
_ONE_MEAN = (
    'use reduction="sum", and divide by the count of the whole step: add it up over the micro-batches, and all_reduce '
    "it. DDP and FSDP average the ranks, so also multiply by their number."
)
_TRAINERS_MEAN = (
    "set `average_tokens_across_devices=True`. If you have a `compute_loss` of your own, divide a summed loss by "
    "`num_items_in_batch`, or pass that on to the model."
)
_REDUCE_INPUT = "pass the block's input through an autograd.Function whose backward all_reduces the gradient."


@cause("no-gradient", title="Wrong", help="`verify`: the optimizer steps on gradients that are all zero or None.")
def no_gradient(step: Compared) -> Explanation | None:
    backwards = len(step.first.losses)
    if backwards not in step.first.cleared or any(
        it.at_step for each in step.theirs for it in each.parameters.values()
    ):
        return None
    return step.explain(
        f"{step.when}, every gradient is zero when the optimizer steps, so the job learns nothing.",
        "They were cleared between the backward and the step. One process makes the same mistake.",
        "call zero_grad after the step, or before the forward.",
        step.first.cleared[backwards],
    )


@cause("clipping-differs", help="`verify`: the gradients equal those of one process before clipping, and not after.")
def clipping_differs(step: Compared) -> Explanation | None:
    if not step.gradients.differing:
        return None
    if step.line("early clip") and not math.isclose(math.prod(it.clipped for it in step.own.parameters.values()), 1):
        return step.explain(
            f"{step.when}, the gradients differ from the reference's: they are clipped between the micro-batches.",
            "They are then only a part of the step's sum, and under no_sync only one rank's.",
            "clip once, after the last backward of the step.",
            "early clip",
        )
    if step.feeding == "whole":
        return None
    order = [what for what in step.first.lines if what in ("clip", "reduce")]
    if order == ["clip", "reduce"] and not math.isclose(step.rescaling(step.own), 1):
        return step.explain(
            f"{step.when}, the gradients differ from the reference's: each rank clips before they are reduced.",
            "One process clips the gradient of the whole batch, which is not the average of clipped gradients.",
            "reduce the gradients first, and then clip them.",
            "clip",
            "reduce",
        )
    factors, own = [step.rescaling(each) for each in step.theirs], step.rescaling(step.own)
    is_changed = not all(math.isclose(factor, 1, rel_tol=1e-6) for factor in (*factors, own))
    is_division = math.isclose(own, 1) and step.gradients.is_uniform and _meaning(step, step.gradients.factor or 0)
    if not is_changed or is_division or not step.was_equal_after_backward:
        return None
    if math.isclose(min(factors), max(factors), rel_tol=step.tolerance):
        how, why = f"the job by {factors[0]:.3g}", "So the job's norm, or its limit, is not that of the whole gradient."
        hint = "count each element once in the norm: all_reduce the squares of shards, but not those of replicas."
    else:
        how = f"the ranks by {listing([f'{factor:.3g}' for factor in factors], 4)}"
        why = "So each rank seems to take the norm of its own shard alone."
        hint = (
            "all_reduce the sum of squares before you take its root. For DTensors, torch's clip_grad_norm_ does that; "
            "for FSDP1, `model.clip_grad_norm_` does."
        )
    what = "clipping" if step.line("clip") else "they are clipped or rescaled"
    return step.explain(
        f"{step.when}, the gradients are equal before {what}, and different after.",
        f"Between the backward and the step, one process multiplies them by {own:.3g}, and {how}. {why}",
        hint,
        "clip",
        "edit",
    )


@cause("gradient-scale", help="`verify`: gradients are an exact multiple of those of one process.")
def gradient_scale(step: Compared) -> Explanation | None:
    gaps = step.unclipped
    if (factor := gaps.factor) is None or not factor or is_compensated(step) or _has_no_targets(step):
        return None
    meaning = _meaning(step, factor)
    subject = "every gradient is" if gaps.is_uniform else f"the gradients of {step.named(gaps.differing)} are"
    summary = f"{step.when}, {subject} exactly {factor:.{2 if abs(factor) >= 0.1 else 4}f} times the reference"
    why, hint, *lines = _scale_cause(step, gaps, factor)
    if gaps.equal:
        why = f"The gradient of {step.named(gaps.equal)} is equal, so the model learns at two rates. {why}"
    if not step.gradients.differing:
        why += " Clipping hides this for now, but not once the gradient is below the limit."
    return step.explain(f"{summary}, which is {meaning}." if meaning else f"{summary}.", why, hint, *lines)


def _scale_cause(step: Compared, gaps: Gaps, factor: float) -> tuple[Any, ...]:
    """Return why, what to try, and the lines to quote."""
    loss, own = (next(iter(each.losses), None) for each in (step.first, step.own))
    rescaled = step.rescaling(step.first) / step.rescaling(step.own)
    if step.job[0].reduction and not step.scaled_by_ranks and not step.line("edit"):
        return (
            "The program changes how gradients are averaged. A comm hook has to divide them by itself, and FSDP's "
            "divide factor stands for all the data-parallel ranks, replicas too.",
            f"divide by the number of data-parallel ranks there, which is {step.replicas}, unless the loss does that.",
            "exchange",
            step.job[0].reduction,
        )
    if factor > 1 and step.line("reduce") and not step.line("edit"):
        return (
            "all_reduce adds up the ranks' gradients. Each is of a mean loss, so they have to be averaged.",
            "divide the gradients by the world size after all_reduce.",
            "reduce",
        )
    if step.line("edit") and step.was_equal_after_backward and not math.isclose(rescaled, 1, rel_tol=step.tolerance):
        return (
            "They are equal after the backward, which has averaged them already, and are then scaled again.",
            "remove that scaling.",
            "edit",
        )
    if step.line("exchange") and not (loss and own and loss.factor != own.factor):
        if factor < 1:
            return (
                "The ranks exchange activations. Each keeps only its own share of their gradient, and the average "
                "over the ranks then divides that by their number.",
                "add up that gradient over the ranks in the backward, as `torch.distributed.nn.functional.all_gather` "
                "does.",
                "exchange",
                "loss",
            )
        return (
            "The ranks exchange activations, and add up a gradient that each of them has whole already.",
            "do not reduce it again: the backward of an all_reduce whose result every rank uses alike is the identity.",
            "exchange",
            "loss",
        )
    if factor < 1 and loss and own and loss.summed and loss.factor == own.factor:
        return (
            "The loss is a sum, or is divided by a count of all the ranks' samples. DDP and FSDP then average the "
            "gradients, which divides by the number of ranks once more.",
            "multiply the loss by the number of data-parallel ranks.",
            "scaling",
            "loss",
        )
    verb, fix = ("multiplied", "divide") if factor > 1 else ("divided", "multiply")
    return (
        f"The loss or the gradients are {verb} once too often. DDP and FSDP average over the ranks by themselves.",
        f"remove the extra factor, or {fix} the loss by {max(factor, 1 / factor):.3g}.",
        step.scaled_by_ranks,
        step.job[0].reduction,
        "edit",
        "scaling",
        "loss",
        "reduce",
    )


def _has_no_targets(step: Compared) -> bool:
    """Whether a rank's batch is all padding, which may happen to give an exact factor."""
    return any(not count.value for each in step.theirs for loss in each.losses for count in loss.counts)


def _meaning(step: Compared, factor: float) -> str:
    sizes = {"the number of data-parallel ranks": step.replicas, "the number of micro-batches": len(step.first.losses)}
    sizes |= {"the number of ranks that share a batch": step.world_size // step.replicas}
    for name, size in ({"the world size": step.world_size} | sizes).items():
        for value, text in ((size, name), (1 / (size or 1), f"one over {name}")):
            if size > 1 and math.isclose(factor, value, rel_tol=2 * step.tolerance):
                return text
    return ""


def is_compensated(step: Compared) -> bool:
    """Whether the learning rate undoes a factor in the gradients, which for plain SGD gives the same update."""
    factor, scaling = step.gradients.factor, step.rate_scaling
    is_linear = step.own.kind == "SGD" and not any(group.get("weight_decay") for group in step.own.settings)
    is_undone = factor and scaling and math.isclose(factor * scaling, 1, rel_tol=step.tolerance)
    return bool(is_linear and is_undone and step.gradients.is_uniform)


@cause("gradient-not-reduced", help="`verify`: ranks that hold the same parameter step on different gradients.")
def gradient_not_reduced(step: Compared) -> Explanation | None:
    gaps = step.gradients
    apart = [name for name in gaps.differing if len(gaps.by_name[name].versions) > 1]
    if not apart or (step.replicas == 1 and step.is_split and not step.has_same_loss):  # then the forward is wrong
        return None
    first, last = gaps.by_name[apart[0]].versions
    subject = "every parameter" if len(apart) == len(gaps.by_name) else step.named(apart)
    summary = f"{step.when}, {who(first.ranks)} and {who(last.ranks)} have different gradients for {subject}."
    if upstream := _upstream(step, gaps):
        return step.explain(summary, upstream, _REDUCE_INPUT, "exchange", "forward")
    return step.explain(
        summary,
        "Each rank has only its own part of the gradient, so the copies of the weights part.",
        "all_reduce these gradients before the step, or call the model through its DDP wrapper.",
        "forward",
        "exchange",
    )


@cause("micro-batches-lost", help="`verify`: gradients are cleared between the micro-batches of a step.")
def micro_batches_lost(step: Compared) -> Explanation | None:
    backwards = len(step.first.losses)
    cleared = {after: line for after, line in step.first.cleared.items() if after < backwards}
    if step.feeding != "whole" or not step.gradients.differing or not cleared:
        return None
    return step.explain(
        f"{step.when}, the gradient is that of only {backwards - max(cleared)} of {backwards} micro-batches.",
        "zero_grad runs between the backwards, so nothing accumulates. One process that accumulates makes the same "
        "mistake; this is from a reference that had all of the step's samples in one batch.",
        "call zero_grad only after the optimizer's step.",
        cleared[max(cleared)],
    )


@cause("mean-of-means", help="`verify`: ranks or micro-batches each take the mean over another number of targets.")
def mean_of_means(step: Compared) -> Explanation | None:
    losses = [[loss for loss in each.losses if loss.counts] for each in step.theirs]
    if not step.unclipped.differing or (step.unclipped.factor and not _has_no_targets(step)) or not all(losses):
        return None
    # The ranks' micro-batches side by side first, and then those of one rank.
    choices = [("ranks", list(row)) for row in zip(*losses, strict=False) if step.feeding != "whole"]
    for whose, row in [*choices, *(("micro-batches", each) for each in losses if step.feeding == "whole")]:
        for same in zip(*(loss.counts for loss in row), strict=False):
            counts = [each.value for each in same]
            if not math.isclose(min(counts), max(counts), rel_tol=1e-6):
                *rest, last = numbers = [f"{each:.4g}" if each < 1e4 else f"{each:.0f}" for each in counts]
                had = f"{', '.join(rest)} and {last}" if len(numbers) <= 6 else listing(numbers)
                unit = {"class weights": "as the sum of their class weights", "tokens": "target tokens"}
                return step.explain(
                    f"{step.when}, the gradients differ from the reference's: the {whose} had {had} "
                    f"{unit.get(row[0].over, 'targets')}, and each took its own mean.",
                    f"The means are then averaged, so a target among few counts for more than one among many. "
                    f"{step.extent(step.unclipped)}",
                    _TRAINERS_MEAN if "transformers.trainer" in step.first.libraries else _ONE_MEAN,
                    same[0].line,
                    row[0].line,
                )
    return None


@cause("gradient-differs", help="`verify`: gradients point another way than those of one process.")
def gradient_differs(step: Compared) -> Explanation | None:
    gaps = step.unclipped if step.unclipped.differing else step.gradients
    if not gaps.differing or is_compensated(step):
        return None
    subject = f"only the gradients of {step.named(gaps.differing)}" if gaps.equal else "the gradients"
    summary = f"{step.when}, {subject} {'are zero, unlike' if gaps.factor == 0 else 'differ from'} the reference's."
    if step.feeding == "whole":
        why = "The job agrees with one process that accumulates, but not with one that has the step's samples at once."
        hint = "check that each micro-batch is weighted by its size, and that no term of the loss mixes samples."
    elif upstream := _upstream(step, gaps):
        why, hint = upstream, _REDUCE_INPUT
    elif step.has_same_loss and step.line("exchange"):
        why = "The loss is equal, so the backward loses something. torch.distributed's collectives pass no gradient on."
        hint = "exchange activations with `torch.distributed.nn.functional`, whose collectives have a backward."
    elif step.has_same_loss:
        why = "The loss is equal, so the backward or the reduction of the gradients differs."
        hint = "check that each of these gradients is averaged over all the data-parallel ranks, and only once."
    elif step.replicas == 1:
        why = "The ranks had one batch and another loss than one process, so the split forward computes something else."
        hint = "check that partial results are added up once, and that a bias or a residual is added after that."
    elif step.line("exchange"):
        why = "The ranks exchange activations, and the mean of their losses is not the loss of one process."
        hint = "check what belongs to the gathered rows. With in-batch negatives, labels begin at rank * batch size."
    elif step.scaled_by_ranks:
        why = "A term of the loss is scaled by another constant than in one process, and the other terms are not."
        hint = "scale a term that every rank has whole, such as a penalty on the weights, as one process would."
    else:
        why = (
            "The mean of the ranks' losses is not the loss of their samples together. That happens if samples meet "
            "each other, as in in-batch negatives, a Dice loss or a normalisation over the batch."
        )
        hint = "gather or all_reduce what the loss needs of other samples, with `torch.distributed.nn.functional`."
    return step.explain(summary, f"{why} {step.extent(gaps)}", hint, "exchange", step.scaled_by_ranks, "loss", "edit")


def _upstream(step: Compared, gaps: Gaps) -> str:
    """Say so if all that differs comes before a tensor-parallel block that is itself right."""
    names = list(gaps.by_name)
    split = [name for name in (*step.job[0].sharded, *step.reference.sharded) if name in gaps.equal]
    if not split:
        return ""
    # The order in which parameters were registered need not be that of the forward.
    later = [name for name in split if names.index(name) > max(map(names.index, gaps.differing))] or split
    return (
        f"All that differs comes before the tensor-parallel block that begins at `{step.label(later[0])}`, so the "
        "gradient of the block's input holds only one rank's share."
    )
