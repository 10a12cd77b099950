"""Why a job makes another update than one process does, although its gradients are equal."""

import math
from functools import partial

from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.reference import Compared
from distdebug.diagnose.registry import Stage, rule
from distdebug.text.words import count, listing

cause = partial(rule, family="silent", stage=Stage.VERIFY, severity="error", title="Differs", order=70)


@cause("schedule-differs", help="`verify`: the learning rate follows another schedule than in one process.")
def schedule_differs(step: Compared) -> Explanation | None:
    if step.has_same_rates or step.rate_scaling:
        return None
    theirs, ours = max(step.rates(), key=lambda pair: abs(pair[0] - pair[1]))
    calls, own_calls = step.first.scheduler_steps, step.own.scheduler_steps
    if calls > own_calls:
        why = (
            f"The scheduler has stepped {count(calls, 'time')} since the optimizer last did, against {own_calls} in "
            "one process, so the schedule ends too early."
        )
        hint = "step the scheduler once for each optimizer step."
        if "accelerate.scheduler" in step.first.libraries:
            why += " Accelerate steps a prepared scheduler once for each process."
            hint = "multiply the schedule's lengths by the number of processes, or keep the scheduler out of `prepare`."
    else:
        why = "The schedule depends on the number of ranks, although one process takes as many steps on this data."
        hint = (
            "count the schedule in optimizer steps. With a DistributedSampler, `len(loader)` is one rank's already, "
            "and `len(dataset)` is not."
        )
    digits = next(n for n in range(3, 12) if f"{theirs:.{n}g}" != f"{ours:.{n}g}")
    return step.explain(
        f"{step.when}, the learning rate is {theirs:.{digits}g}, against {ours:.{digits}g} in one process.",
        f"The gradients agree. {why}",
        hint,
        step.job[0].scheduler,
        "schedule",
        "step",
    )


@cause("update-differs", help="`verify`: the optimizer makes another update from the same gradients.")
def update_differs(step: Compared) -> Explanation | None:
    if step.feeding == "whole" or not (gaps := step.updates).differing:
        return None
    changed = {
        f"`{key}` is {value:g} against {ours[key]:g}"
        for theirs, ours in zip(step.first.settings, step.own.settings, strict=False)
        for key, value in theirs.items()
        if key not in ("lr", "initial_lr") and not math.isclose(value, ours.get(key, value))
    }
    if changed:
        why, hint = (
            f"In the job, {listing(sorted(changed))}.",
            "give the optimizer the same settings on any number of ranks.",
        )
    elif any(len(gaps.by_name[name].versions) > 1 for name in gaps.differing):
        why = "The ranks also differ from each other after the step."
        hint = "give every rank the same learning rate and optimizer state."
    else:
        why = "An optimizer that takes a norm or a product of a whole tensor gets another result from a shard of it."
        hint = "have the optimizer work on whole tensors, or all_reduce its norms."
    subject = f"the update of {step.named(gaps.differing)}" if gaps.equal else "the update"
    return step.explain(
        f"{step.when}, {subject} differs from the reference's, although the gradients are equal.",
        f"{why} {step.extent(gaps)}",
        hint,
        "step",
    )
