"""Why a parameter that should be equal on the ranks is not. The rules are tried from top to bottom."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

from distdebug.diagnose.describe import at
from distdebug.diagnose.drift import Drift
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.source import Statement
from distdebug.recording.events import Call, Frame, Role, Step, user_frames
from distdebug.text.words import count, who

_MOST_STEPS = 5_000


@rule("added-after-wrapping", "silent", Stage.DRIFT, "A parameter was added to the model after DDP had wrapped it.")
def added_after_wrapping(drift: Drift) -> Explanation | None:
    if drift.replica.sync != "added":
        return None
    return drift.explain(
        "It was put into the model after DDP had wrapped it, and DDP reduces only the parameters it saw then.",
        "finish changing the model before you wrap it, or wrap it again.",
        [drift.line(drift.replica.site)],
    )


@rule("unfrozen-after-wrapping", "silent", Stage.DRIFT, "A parameter was frozen when DDP wrapped the model.")
def unfrozen_after_wrapping(drift: Drift) -> Explanation | None:
    if drift.replica.sync != "frozen":
        return None
    return drift.explain(
        f"It was frozen when DDP wrapped the model{at(drift.stack(drift.replica.site))}, so DDP never reduces its "
        "gradient.",
        "wrap the model in DDP again after you unfreeze it.",
        [drift.line(drift.replica.site)],
    )


@rule("outside-ddp", "silent", Stage.DRIFT, "A parameter is in the optimizer, but in no wrapped model.")
def outside_ddp(drift: Drift) -> Explanation | None:
    if drift.replica.sync != "outside":
        return None
    if drift.job.topology.data_parallel_groups(drift.first.number):
        if drift.began_apart:
            return drift.explain(
                "It is in the optimizer, but in no DDP or FSDP model. So it was not copied from rank 0 at the start, "
                "its gradient is not averaged, and each rank trains a different one. If that is meant, seed it "
                "by the rank and give it an optimizer of its own, and this warning goes.",
                "make it part of the model that is wrapped, or wrap it too. One seed for all ranks is not enough.",
                [*_built_at(drift), drift.line(drift.optimizer.site)],
            )
        return drift.explain(
            "It began equal on these ranks and is in the optimizer, but in no DDP or FSDP model, so each rank "
            "trains its own copy.",
            "make it part of the model that is wrapped, or wrap it too.",
            [drift.line(drift.optimizer.site)],
        )
    return drift.explain(
        "A DistributedSampler splits the data, but no gradients are averaged between the ranks, so each trains "
        "a model of its own on its part.",
        "wrap the model, as in `model = DistributedDataParallel(model)`, and call the wrapper.",
        [drift.line(drift.optimizer.site)],
    )


def _built_at(drift: Drift) -> list[Frame]:
    """Return the line that assigned the variable which the parameter's name begins with."""
    made = drift.line(drift.optimizer.site)
    return drift.job.source.last_assignment(made, drift.replica.name.partition(".")[0]) if made else []


@rule(
    "different-start",
    "silent",
    Stage.DRIFT,
    "Gradients are reduced by hand or by HSDP, but the ranks began with different values.",
)
def different_start(drift: Drift) -> Explanation | None:
    if not (drift.replica.sync == "by hand" and drift.began_apart):
        return None
    return drift.explain(
        "Its gradient is all-reduced, but the ranks did not start from the same values. DDP copies rank 0's "
        "parameters to the others; fully_shard and your own all_reduce do not, nor does FSDP1 by default.",
        "build the model from one seed on all ranks, or broadcast the parameters from rank 0 before training.",
        [drift.line(drift.optimizer.site)],
    )


@rule("step-under-no-sync", "silent", Stage.DRIFT, "The optimizer stepped on gradients that were never reduced.")
def step_under_no_sync(drift: Drift) -> Explanation | None:
    if drift.own.unreduced != "no_sync":
        return None
    return drift.explain(
        "The last forward of that step ran under no_sync, so the optimizer used each rank's own gradients.",
        "run the last micro-batch before each step outside no_sync, also in a short last group of an epoch.",
        [drift.line(drift.own.forward)],
    )


@rule(
    "forward-bypasses-ddp",
    "silent",
    Stage.DRIFT,
    "The forward went to the model inside DDP: through `.module`, a method, or a `torch.compile` of it.",
)
def forward_bypasses_ddp(drift: Drift) -> Explanation | None:
    if drift.own.unreduced == "bypass":
        callers = reversed(user_frames(drift.stack(drift.own.forward)))
        unwrapping = [frame for frame in callers if "module" in drift.job.source.statement(frame).attributes]
        return drift.explain(
            "The forward called the model inside DDP (`.module`), not DDP itself, so no gradients were reduced.",
            "call the DDP wrapper for every forward that is trained on, and keep `.module` for evaluation.",
            [drift.line(drift.own.forward), *unwrapping],
        )
    # Hooks do not see a call in compiled code or to a method, but the step then has no forward of the wrapper.
    if drift.replica.sync != "reduced" or drift.differed_before or not drift.gradients_differ:
        return None
    run, end = drift.first.run, drift.own.t
    steps = _steps_before(drift)
    backward = max((step.t for step in steps if step.kind == "backward"), default=0.0)
    began = max((step.t for step in steps if step.kind == "optimizer" and step.t < backward), default=0.0)
    forwards = [step for step in steps if step.kind == "forward" and step.grad and step.t > began]
    reduced = any(began < op.start < end and op.call.is_ddp_reduction for op in run.ops)
    if not backward or reduced or any(step.wrapper for step in forwards):
        return None
    return drift.explain(
        "The DDP wrapper was not called in that step, so no gradients were reduced. The forward went to the model "
        "inside it: through `.module`, one of its methods, or a torch.compile of it.",
        "call the wrapper itself for every forward that is trained on, and give torch.compile the wrapper.",
        [drift.line(step.site) for step in forwards[-1:]],
    )


def _steps_before(drift: Drift) -> list[Step]:
    """Return the steps that lead up to the one that was checked, as far back as none is missing."""
    recording, steps, end = drift.job.recording, drift.first.run.steps, drift.own.t
    since = recording.trimmed if end > recording.kept_until else 0.0
    first, last = (bisect_right(steps, t, key=lambda step: step.t) for t in (since, end))
    return steps[first:last][-_MOST_STEPS:]


def _unreduced_steps(drift: Drift) -> Iterator[tuple[Step, Step | None, Step]]:
    """Yield the steps whose last backward no reduction followed, each with its last forward and that backward."""
    run, end = drift.first.run, drift.own.t

    def reduces(call: Call) -> bool:
        by_hand = call.is_direct and call.op == "all_reduce" and max(call.sizes, default=0) >= drift.replica.size
        return call.role is Role.GRADIENTS or (by_hand and drift.replica.sync == "by hand")

    ops = run.ops[: bisect_right(run.ops, end, key=lambda op: op.start)][-_MOST_STEPS:]
    reductions = [op.start for op in ops if reduces(op.call)]
    forward = backward = None
    for step in _steps_before(drift):
        if step.kind == "forward" and step.grad and step.wrapper:
            forward = step
        elif step.kind == "backward":
            backward = step
        elif step.kind == "optimizer" and backward:
            earlier = bisect_right(reductions, backward.t)
            if earlier == bisect_right(reductions, step.t) and (earlier or (forward and forward.no_sync)):
                yield step, forward, backward


@rule(
    "backward-not-reduced",
    "silent",
    Stage.DRIFT,
    "The last backward before a step added gradients that were not reduced, as a second backward of one forward does.",
)
def backward_not_reduced(drift: Drift) -> Explanation | None:
    if drift.replica.sync not in ("reduced", "by hand") or not (drift.differed_before or drift.gradients_differ):
        return None
    equal = drift.history.steps.get(drift.last_equal, {}).get(drift.first.number)
    since, found = equal.t if equal else 0.0, list(_unreduced_steps(drift))
    # A backward that did no harm in earlier steps is another model's.
    harmless = {backward.site for step, _, backward in found if step.t <= since}
    suspects = [(forward, backward) for _, forward, backward in found if backward.site not in harmless]
    if not drift.differed_before:  # then only the step that was checked can be at fault
        backwards = (step for step in reversed(drift.first.run.steps) if step.kind == "backward")
        last = next((step for step in backwards if step.t < drift.own.t), None)
        suspects = [each for each in suspects if each[1] is last]
    if not suspects:
        return None
    forward, backward = suspects[0]
    why = (
        f"No gradients were reduced between the backward{at(drift.stack(backward.site))} and the step after it, so "
        "the optimizer used what each rank had computed by itself."
    )
    if forward and forward.no_sync:
        why += " Its forward ran under no_sync."
        hint = "run the last micro-batch before each step outside no_sync, also in a short last group of an epoch."
    elif drift.replica.sync == "reduced":
        why += " DDP reduces only in the first backward after each of its forwards."
        hint = "add the losses up and call backward once, or give each backward a forward of its own just before it."
    else:
        hint = "reduce the gradients after the last backward of each step."
    return drift.explain(why, hint, [drift.line(backward.site), drift.line(forward.site) if forward else None])


def _suspects(drift: Drift, wanted: Callable[[Statement], object], besides: set[str] | None = None) -> list[Frame]:
    """Choose lines to quote. Lines under an `if` are preferred, since only some ranks may have run them."""
    source = drift.job.source
    lines = [it for it in source.search(drift.stack(drift.own.site), wanted) if it.place not in (besides or ())]
    return ([line for line in lines if source.is_conditional(line)] or lines)[:2]


@rule("different-learning-rates", "silent", Stage.DRIFT, "The ranks' optimizers have different learning rates.")
def different_learning_rates(drift: Drift) -> Explanation | None:
    if len(sides := drift.sides(lambda sums: sums.rates)) > 1:
        groups = zip(*(it.rates for _, it in sides), strict=False)
        odd = next((index for index, rates in enumerate(groups) if len(set(rates)) > 1), 0)
        rates = "; ".join(f"{rate:.9g} on {who(ranks)}" for ranks, it in sides[:4] for rate in it.rates[odd : odd + 1])
        why = f"The learning rates differ: `lr`{f' of param_groups[{odd}]' * bool(odd)} is {rates}."
    elif len(drift.sides(lambda sums: sums.schedule)) > 1:
        why = "The learning rates (`lr`) differed in a step between those two, though they are equal again."
    else:
        return None
    # A `.step()` that is not an optimizer's is a scheduler's.
    sites = {step.site for step in drift.first.run.steps[:_MOST_STEPS] if step.kind == "optimizer"}
    optimizer_lines = {frame.place for site in sites for frame in drift.stack(site)}
    lines = _suspects(drift, lambda it: "step" in it.calls or it.assigns("lr"), optimizer_lines)
    return drift.explain(
        why,
        "set the rate, or step the scheduler, in the same way on every rank. If it follows a metric or the size of "
        "a batch, all_reduce that first.",
        [drift.line(drift.optimizer.site)] if drift.step == 1 and not lines else lines,
    )


@rule("skipped-step", "silent", Stage.DRIFT, "Some ranks skipped an optimizer step.")
def skipped_step(drift: Drift) -> Explanation | None:
    if len(sides := drift.sides(lambda sums: sums.backwards)) < 2:
        return None
    counts = "; ".join(f"{count(it.backwards, 'backward')} on {who(ranks)}" for ranks, it in sides[:4])
    return drift.explain(
        f"That step came after {counts}, so some ranks skipped a step that the others took.",
        "all_reduce the decision to skip, so that all ranks step or none does.",
    )


def _edits_gradients(statement: Statement) -> bool:
    clips = any(name.startswith("clip_grad") for name in statement.calls)
    return clips or statement.assigns("grad") or ("grad" in statement.attributes and statement.modifies)


def _edits_weights(statement: Statement) -> bool:
    renormalises = bool(statement.calls & {"Embedding", "EmbeddingBag"} and statement.passes("max_norm"))
    replaces = bool(statement.calls & {"load_state_dict", "reset_parameters"}) or statement.assigns(
        "weight", "bias", "data"
    )
    return renormalises or replaces or (statement.modifies and not _edits_gradients(statement))


@rule("edited-in-place", "silent", Stage.DRIFT, "Something outside the optimizer changed a parameter on some ranks.")
def edited_in_place(drift: Drift) -> Explanation | None:
    if not drift.differed_before:
        return None
    lines = _suspects(drift, _edits_weights)
    return drift.explain(
        f"Something outside the optimizer's step changed it{f', perhaps at {lines[0].place}' if lines else ''}.",
        "make the same change on every rank, from the same values, or broadcast the result.",
        lines,
    )


@rule("different-gradients", "silent", Stage.DRIFT, "Some ranks changed the gradients after they were reduced.")
def different_gradients(drift: Drift) -> Explanation | None:
    if not drift.gradients_differ:
        return None
    return drift.explain(
        "It was equal before that step, but the ranks gave the optimizer different gradients for it.",
        "clip, scale or add to gradients in the same way on every rank, and only after they have been reduced.",
        _suspects(drift, _edits_gradients),
    )


@rule("different-optimizers", "silent", Stage.DRIFT, "The ranks' optimizers have different settings or states.")
def different_optimizers(drift: Drift) -> Explanation:
    return drift.explain(
        "It and its gradient were equal before that step, so the optimizers' settings or states differ.",
        "give every rank's optimizer the same settings, and load its state on all of them.",
        _suspects(drift, lambda it: "load_state_dict" in it.calls),
    )
