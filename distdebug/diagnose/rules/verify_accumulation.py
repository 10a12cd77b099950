"""Mistakes in dividing an accumulated loss. One process makes them too, so they are read from the loss itself."""

import math
from functools import partial

from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.reference import Compared
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.traces import accumulates

cause = partial(rule, family="silent", stage=Stage.VERIFY, severity="error", title="Differs", order=60)


@cause("divided-twice", help="`verify`: a mean loss is divided twice by the number of micro-batches.")
def divided_twice(step: Compared) -> Explanation | None:
    k = len(step.own.losses)
    if not math.isclose(_accumulated_factor(step) * k, 1):
        return None
    return step.explain(
        f"{step.when}, every gradient is {1 / k:.2f} times that of one big batch: the loss is divided by {k} twice.",
        f"{k} micro-batches accumulate, and `accelerator.backward` divides the loss by their number itself. One "
        "process that accumulates makes the same mistake.",
        "divide the loss only once.",
        *(it.line for it in reversed(step.first.losses[0].scalings)),
        "backward",
        "loss",
    )


@cause(
    "undivided-accumulation",
    help="`verify`: the mean losses of a step's micro-batches are added up, and not averaged.",
    severity="warning",
    title="",
    order=90,
)
def undivided_accumulation(step: Compared) -> Explanation | None:
    k = len(step.own.losses)
    if not math.isclose(_accumulated_factor(step), k or 1):
        return None
    return step.explain(
        f"{step.when}, every gradient is {k:.2f} times that of one big batch, which is the number of micro-batches.",
        "Each micro-batch's mean loss is added whole. One process that accumulates does the same, so the learning "
        "rate and the clipping limit may allow for it.",
        f"divide the loss by {k} before the backward.",
        "backward",
        "loss",
    )


@cause(
    "short-accumulation",
    help="`verify`: a step has fewer micro-batches than its loss is divided by.",
    severity="warning",
    title="",
    order=90,
)
def short_accumulation(step: Compared) -> Explanation | None:
    full, losses = step.job[0].steps[0].losses, step.first.losses
    k, n = len(full), len(losses)
    if not 0 < n < k or step.line("edit") or not accumulates(step.job[0]):
        return None
    if any(it.summed or not math.isclose((it.factor or 0) * k, 1) for it in (*full, *losses)):
        return None
    return step.explain(
        f"{step.when}, every gradient is {n / k:.2f} times that of one big batch: the step has only {n} of {k} "
        f"micro-batches, and each is still divided by {k}.",
        "The epoch's batches are not a multiple of that number. One process that accumulates does the same.",
        "divide by the number of micro-batches that the step really has, or drop the rest of the epoch.",
        "scaling",
    )


def _accumulated_factor(step: Compared) -> float:
    """Return what a step's mean losses add up to, as a multiple of their mean. 0 if that is unknown."""
    losses = step.own.losses
    if len(losses) < 2 or len({(it.backward, it.factor, it.summed) for it in losses}) > 1 or losses[0].summed:
        return 0
    if not accumulates(step.job[0]) or step.own.cleared or step.line("edit") or len(step.first.losses) != len(losses):
        return 0
    clipping = math.prod(it.clipped for it in list(step.own.parameters.values())[:1])
    if not math.isclose(step.rescaling(step.own), clipping, rel_tol=1e-3):  # the program divides them afterwards
        return 0
    return (losses[0].factor or 0) * len(losses)
