"""Errors that only arise because the model is split, sharded or run in a subgroup."""

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import count, listing, spans, who


def _at(failure: Failure) -> str:
    error = failure.error
    return describe.at(error.cause.stack if error.cause and ev.user_frames(error.cause.stack) else error.stack)


@rule(
    "split-output",
    "crash",
    Stage.EXCEPTION,
    "The output of a layer under ColwiseParallel was used as if it were whole, as in a reshape by the full head count.",
    order=40,
)
def split_output(failure: Failure) -> Explanation | None:
    split = failure.error.parallelism
    if not isinstance(split, ev.SplitOutput):
        return None
    width, plan = split.full_width // split.parts, describe.innermost(split.planned_at)
    if split.uneven:
        hint = f"make the number of heads a multiple of {split.parts}, the number of tensor-parallel ranks."
    elif split.reshaped:
        hint = (
            f"write -1 for the number of heads, or divide that number by {split.parts} once the model is parallelized."
        )
    else:
        hint = (
            "give the next Linear RowwiseParallel(), with only elementwise ops in between. Where the whole output is "
            "needed, use ColwiseParallel(output_layouts=Replicate())."
        )
    return failure.explain(
        f"ColwiseParallel leaves each rank {width} of the {split.full_width} output features of `{split.layer}`, but "
        f"the {'reshape' if split.reshaped else 'code'}{_at(failure)} expects "
        f"{'whole heads' if split.uneven else 'them all'}.",
        f"The plan{describe.at(split.planned_at)} splits that layer over {split.parts} ranks. It returns an ordinary "
        "tensor with only this rank's columns, and sizes that the module keeps, such as a head count, do not change.",
        hint,
        causes=[plan] if plan else [],
    )


@rule(
    "whole-input",
    "crash",
    Stage.EXCEPTION,
    "A layer under RowwiseParallel was given all the features, where it takes each rank's share.",
    order=40,
)
def whole_input(failure: Failure) -> Explanation | None:
    whole = failure.error.parallelism
    if not isinstance(whole, ev.WholeInput):
        return None
    plan = describe.innermost(whole.planned_at)
    return failure.explain(
        f"RowwiseParallel makes `{whole.layer}` take {whole.full_width // whole.parts} features from each rank, but it "
        f"was given all {whole.full_width}{_at(failure)}.",
        f"The plan{describe.at(whole.planned_at)} splits that layer over {whole.parts} ranks. It takes its input to be "
        f"split already, so PyTorch counts {whole.full_width * whole.parts} features.",
        "give the Linear before it ColwiseParallel(), and check that key's spelling in the plan. Or, to have the input "
        "split here, use RowwiseParallel(input_layouts=Replicate()).",
        causes=[plan] if plan else [],
    )


@rule(
    "uncast-tensor",
    "crash",
    Stage.EXCEPTION,
    "Under FSDP's mixed precision, a buffer or another tensor stayed in float32 and met one that was cast.",
    order=40,
)
def uncast_tensor(failure: Failure) -> Explanation | None:
    uncast = failure.error.parallelism
    if not isinstance(uncast, ev.UncastTensor):
        return None
    dtype, tensor = uncast.param_dtype, f"the {uncast.role} `{uncast.name}`"
    why = (
        f"FSDP's `param_dtype` casts the parameters and a unit's inputs to {dtype}. It does not cast buffers, other "
        "attributes, or tensors that the forward makes."
    )
    if uncast.name and not uncast.certain:
        why += (
            f" One possible source is {tensor}, which is float32 and turns whatever it is combined with into float32."
        )
    cast = f"cast `{uncast.name}` where the forward uses it, as in `self.{uncast.name.rpartition('.')[2]}.to(x.dtype)`"
    make = "make new tensors with `dtype=x.dtype`, and cast back after any .float()"
    hint = f"{cast if uncast.certain else f'{cast}; {make}' if uncast.name else make}. Here x is any activation."
    return failure.explain(
        f"under FSDP's mixed precision, {tensor if uncast.certain else 'a tensor'} stayed in float32 and met a {dtype} "
        f"one{_at(failure)}.",
        why,
        hint,
    )


@rule("mixed-dtensor", "crash", Stage.EXCEPTION, "An operator was given both a DTensor and a plain tensor.", order=40)
def mixed_dtensor(failure: Failure) -> Explanation | None:
    mixed, message = failure.error.parallelism, failure.error.message
    if "loading state_dict" in message and "mixed torch.Tensor and DTensor" in message:
        return failure.explain(
            f"{who(failure.ranks)} loaded a state dict{_at(failure)} that is not sharded as the model is.",
            "load_state_dict copies each tensor as it is, and cannot copy between a plain tensor and a DTensor.",
            "load a full state dict before you shard the model, or afterwards with set_model_state_dict(model, state, "
            "options=StateDictOptions(full_state_dict=True)).",
        )
    if not isinstance(mixed, ev.MixedTensors):
        return None
    kind = "tensor" if mixed.role == "value" else mixed.role
    plain = f"the plain {kind} {mixed.plain}" if mixed.plain else "a plain tensor"
    if (
        "_foreach_" in mixed.operator
        or "_fused_" in mixed.operator
        or mixed.role == "gradient"
        or _clips(failure.error)
    ):
        hint = (
            "some parameters are DTensors and some are not, so handle them apart: give the optimizer one parameter "
            "group of each kind (or foreach=False), and take the gradient norm of each kind by itself."
        )
    elif mixed.role == "parameter":
        hint = f"add the module of {mixed.plain} to the parallel plan, or give it a plain input with .full_tensor()."
    else:
        hint = (
            "if the plain tensor is the same on all ranks, wrap it: DTensor.from_local(tensor, mesh, [Replicate()]). "
            "Or make the DTensor plain, with .full_tensor() for all of it or .to_local() for this rank's part."
        )
    other = f"the DTensor {mixed.distributed} ({mixed.placements})" if mixed.distributed else "a DTensor"
    return failure.explain(
        f"{plain} met {other}{_at(failure)}.",
        f"{mixed.operator} needs every operand to be a DTensor, because PyTorch cannot tell whether a plain tensor is "
        "a whole or a shard.",
        hint,
    )


def _clips(error: ev.Error) -> bool:
    return any(frame.file.endswith("nn/utils/clip_grad.py") and not frame.user for frame in error.stack)


@rule(
    "rank-outside-group",
    "crash",
    Stage.EXCEPTION,
    "A rank within a group was passed where PyTorch takes a global rank, or the other way round.",
    order=40,
)
def rank_outside_group(failure: Failure) -> Explanation | None:
    wrong = failure.error.parallelism
    if not isinstance(wrong, ev.RankOutsideGroup):
        return None
    given, members = wrong.given, wrong.members
    named = (it for it in failure.first.groups.values() if it.members == members and it.dimension)
    group = next(map(describe.group_name, named), f"the group of ranks {spans(members)}")
    if wrong.as_global:
        what, why = (
            f"is not a global rank of {group}",
            "`src` and `dst` are global ranks, also when you pass a `group`.",
        )
        hint = "pass a rank of that group, or use a group that holds this one."
        if 0 <= given < len(members):
            why += f" Rank {given} within this group is global rank {members[given]}."
            hint = f"pass it as `group_src` or `group_dst`, or convert it with dist.get_global_rank(group, {given})."
    else:
        what, why = f"is not a rank within {group}", f"The ranks within this group are 0 to {len(members) - 1}."
        hint = "pass a rank in that range."
        if given in members:
            hint = f"pass it as `src` or `dst`, or convert it with dist.get_group_rank(group, {given})."
    return failure.explain(f"{who(failure.ranks)} passed {given}{_at(failure)}, which {what}.", why, hint)


@rule(
    "uninitialised",
    "silent",
    Stage.NON_FINITE,
    "After `to_empty`, a model ran with parameters or buffers that nothing had written.",
    order=10,
)
def uninitialised(job: Analysis) -> Explanation | None:
    seen = {rank.number: events[0] for rank in job.ranks if (events := rank.run.events(ev.Uninitialised))}
    if not seen:
        return None
    event, sites = seen[min(seen)], job.ranks[min(seen)].sites
    names = [f"`{name}`" for name in (*event.parameters, *event.buffers)]
    kinds = [count(len(it), kind) for kind, it in (("parameter", event.parameters), ("buffer", event.buffers)) if it]
    buffers = " A buffer's value from __init__ is lost too, and one that is not persistent is in no checkpoint."
    return quoting(
        sorted(seen),
        f"on {who(seen)}, `{event.model}` ran with {' and '.join(kinds)} "
        f"that nothing had initialised after to_empty: {listing(names, 4)}.",
        "to_empty gives every tensor new memory, which holds whatever was there before: often zeros, sometimes NaN."
        + buffers * bool(event.buffers),
        "after to_empty, call reset_parameters() on every module that has it or load a checkpoint, and compute the "
        "other parameters and buffers again yourself.",
        [describe.innermost(sites[site]) for site in (event.site, event.forward)],
    )
