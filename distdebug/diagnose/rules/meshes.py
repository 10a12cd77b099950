"""The ranks along a tensor-parallel dimension disagree about something that is meant to be the same on all of them."""

from distdebug.diagnose import describe
from distdebug.diagnose.batches import seeds, unequal_activations
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.drift import Drift
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stacks import lines
from distdebug.recording import events as ev
from distdebug.text.words import listing, who

_SEED_ALIKE = (
    "call torch.manual_seed with the same number on every rank before you build the model. Or load or broadcast the "
    "weights on every rank."
)


@rule(
    "different-shape",
    "desync",
    Stage.DIVERGENCE,
    "The ranks of a tensor-parallel group gave a module tensors of different shapes.",
    order=45,
    title="Mismatch",
)
def different_activations(divergence: Divergence) -> Explanation | None:
    odd, rest = divergence.odd, divergence.rest
    if odd.op is None or rest.op is None or odd.op.slot is not rest.op.slot or lines(odd.op) != lines(rest.op):
        return None
    kinds = {(it.issuer, it.role, it.op, it.module) for it in (odd.call, rest.call)}
    module = odd.call.module
    if kinds != {(ev.Issuer.DTENSOR, ev.Role.NONE, odd.call.op, module)} or not module:
        return None
    if odd.call.sizes == rest.call.sizes:
        return None
    group, ours, theirs = describe.group_name(odd.op.group), _inputs(divergence, odd), _inputs(divergence, rest)
    odd_ranks, other_ranks = (who(set(side.ranks) & set(odd.op.group.members)) for side in (odd, rest))
    why = f"`{module}` is split over these ranks, and DTensor puts their parts together with this {odd.call.op}."
    hint = "give the ranks of this group one batch, padded to the same length. Draw it by the data-parallel rank."
    if ours and theirs and ours.shapes != theirs.shapes:
        summary = (
            f"in {group}, {odd_ranks} gave `{ours.model}` a batch of shape {_shapes(ours.shapes)}, "
            f"and {other_ranks} one of {_shapes(theirs.shapes)}."
        )
    else:
        summary = (
            f"in {group}, `{module}` has a tensor of shape {_shapes(odd.call.shapes)} on {odd_ranks}, "
            f"and one of {_shapes(rest.call.shapes)} on {other_ranks}."
        )
        if odd.call.op == "all_gather":
            hint += f" If it is one batch, make the dimension that is split a multiple of {len(odd.op.group.members)}."
    return divergence.explain(summary, why, hint)


def _inputs(divergence: Divergence, side: Side) -> ev.AssumedEqual | None:
    """Return the record of the forward that a side is in, if that was one of those that were checked."""
    began = max((step.t for step in side.steps if step.kind == "forward"), default=0.0)
    events = (ranks.get(side.first.number) for ranks in divergence.job.recording.checks.assumed_equal.values())
    return next((each for each in events if each and each.t >= began), None)


def _shapes(shapes: tuple[ev.Shape, ...]) -> str:
    return listing([str(list(shape)) for shape in shapes], most=3)


@rule(
    "outside-the-plan",
    "silent",
    Stage.DRIFT,
    "A parameter that the tensor-parallel plan leaves out differs between the ranks of a tensor-parallel group.",
    order=30,
)
def outside_the_plan(drift: Drift) -> Explanation | None:
    if drift.replica.sync != "unplanned":
        return None
    why = "It is not in the tensor-parallel plan, so each of these ranks has a copy, and nothing keeps them equal."
    if drift.differed_before and drift.step == 1:
        why += " They began with different values: parallelize_module copies only the layers in its plan from one rank."
        return drift.explain(why, _SEED_ALIKE, _seeds(drift))
    if drift.differed_before or not drift.gradients_differ:
        return None  # as for any other replica
    unequal = (events for group, events in unequal_activations(drift.job) if group.id == drift.replica.group)
    if events := next(unequal, None):
        return drift.explain(
            f"{why} Their gradients differed, and so did the input of `{events[min(events)].module}`, although the "
            "batch was the same. Dropout does that if the ranks have different seeds.",
            "give the ranks of this group one seed: make it from the data-parallel rank, not from the global one.",
            _seeds(drift),
        )
    return drift.explain(
        f"{why} Their gradients differed. That happens if the layer sees only this rank's part of the sequence or of "
        "the heads, if dropout has different seeds, or in the last bits if a GPU kernel is not deterministic.",
        "if the layer sees only a part, add it to the plan with SequenceParallel(), or all_reduce its gradient in this "
        "group. Otherwise give the group's ranks one seed, and call torch.use_deterministic_algorithms(True).",
    )


@rule(
    "different-start",
    "silent",
    Stage.DRIFT,
    "A DTensor that is marked as replicated began with different values.",
    order=30,
)
def replicated_apart(drift: Drift) -> Explanation | None:
    if not (drift.replica.sync == "placed" and drift.step == 1 and drift.differed_before):
        return None
    return drift.explain(
        "It is a DTensor that is Replicate() along this group, which DTensor takes on trust. But the ranks did not "
        "start from the same values.",
        _SEED_ALIKE,
        _seeds(drift),
    )


@rule(
    "outside-ddp",
    "silent",
    Stage.DRIFT,
    "Nothing averages the gradients along one dimension of a mesh.",
    order=30,
)
def unaveraged_dimension(drift: Drift) -> Explanation | None:
    if drift.replica.sync != "outside" or not (drift.group and drift.group.dimension):
        return None
    when = "before you make the stage" if drift.job.topology.stages(drift.first.number) else "after parallelize_module"
    return drift.explain(
        f"The model is split along another dimension of the mesh, but nothing averages its gradients along "
        f"{drift.group.dimension}, so each of these ranks trains a model of its own.",
        f'{when}, call `fully_shard(model, mesh=mesh["{drift.group.dimension}"])`. Make the optimizer after that.',
        [drift.line(drift.optimizer.site)],
    )


def _seeds(drift: Drift) -> list[ev.Frame]:
    return seeds(drift.job, drift.stack(drift.own.site), by_rank=True)[:1]
