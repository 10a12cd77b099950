"""The ranks used a DDP or FSDP model differently."""

from itertools import pairwise

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Place
from distdebug.diagnose.partings import lines
from distdebug.diagnose.reasons import control
from distdebug.diagnose.split import Reason, Side, Split
from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.text.words import capital, count, listing, who


def _in_model(side: Side) -> bool:
    in_forward = any(frame.function == "forward" for frame in side.stack)
    return in_forward or side.purpose.startswith(("DDP", "FSDP", "SyncBatchNorm", "DTensor"))


def _line_of(side: Side, step: ev.Step) -> list[Place]:
    frame = describe.innermost(side.stack_of(step))
    return [(side.ranks, frame)] if frame else []


# By purpose: what was asked for, why it needs every rank, and what may stay on one.
_GATHERS = {
    "state dict": ("a sharded model's state dict", "Each rank holds one shard", "the `torch.save`"),
    "DTensor.full_tensor": ("a DTensor's full value", "Each rank holds one part", "the use of the result"),
    "distributed checkpoint": ("a distributed checkpoint", "The ranks plan and write it together", "the logging"),
}


def state_dict(split: Split) -> Reason | None:
    for saver, other in split.pairs:
        if saver.purpose in _GATHERS and other.purpose != saver.purpose:
            what, why, rest = _GATHERS[saver.purpose]
            guard = control.guard_of(split, saver, other)
            return Reason(
                "lone-state-dict",
                f"only {who(saver.ranks)} asked for {what}.",
                f"{why}, so this is a collective even if only one rank wants the result."
                + (f" It depends on `{guard.code}` at {guard.place}." if guard else ""),
                f"make the call on every rank, and keep only {rest} under `if rank == 0`.",
                [(saver.ranks, guard)] if guard else [],
            )
    return None


def skipped_unit(split: Split) -> Reason | None:
    odd, rest = split.odd, split.rest
    if not (odd.op and rest.op and odd.op.call.unit and rest.op.call.unit):
        return None
    if odd.op.call.unit == rest.op.call.unit or len(odd.forwards) != len(rest.forwards):
        return None
    guards = control.guards(split)
    return Reason(
        "skipped-layer",
        f"{who(odd.ranks, 'is', 'are')} at FSDP unit {odd.op.call.unit} "
        f"while {who(rest.ranks, 'is', 'are')} at {rest.op.call.unit}.",
        "A unit's parameters are gathered from all ranks, so all must run the same units in the same order."
        + control.branches_taken(guards),
        "run every unit on every rank, on a dummy input multiplied by 0 where there is no data, "
        "or shard only the module around the branch.",
        guards,
    )


def unused_parameters(split: Split) -> Reason | None:
    for side, other in split.pairs:
        unreduced = side.first.run.unreduced
        if unreduced and side.forwards and other.purpose == "DDP gradients" and unreduced.t >= side.forwards[-1].t:
            if not unreduced.parameters:
                return Reason(
                    "skipped-backward",
                    f"on {who(side.ranks)}, backward reached none of the model's parameters.",
                    "Its loss did not come from the model's output, so DDP did not reduce gradients there.",
                    "where there is nothing to learn, use `output.sum() * 0` as the loss, not a new tensor.",
                    _line_of(side, side.forwards[-1]),
                    side.ranks,
                )
            return Reason(
                "unused-parameters",
                f"on {who(side.ranks)}, {listing(unreduced.parameters)} got no gradient.",
                f"DDP reduces gradients only when all are ready, so {who(side.ranks)} {split.doing(side)} without.",
                "make the loss depend on every parameter, or pass find_unused_parameters=True to DDP.",
                _line_of(side, side.forwards[-1]),
                side.ranks,
            )
    return None


def no_sync(split: Split) -> Reason | None:
    def pattern(side: Side) -> list[bool]:
        return [step.no_sync for step in side.forwards if step.grad]

    ours, theirs = pattern(split.odd), pattern(split.rest)
    differs = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    for quiet, syncing in split.pairs:
        left_open = pattern(quiet)[-1:] == [True] and _in_model(syncing)
        if not (left_open or (differs is not None and pattern(quiet)[differs])):
            continue
        tallies = [
            f"{who(side.ranks)} ran {count(len(pattern(side)), 'micro-batch')} and "
            f"synchronised {pattern(side).count(False)}"
            for side in (quiet, syncing)
        ]
        last = [step for step in quiet.forwards if step.no_sync][-1]
        skips = control.skips_around(split, quiet.stack_of(last)) if len(ours) != len(theirs) else []
        return Reason(
            "no-sync-out-of-step",
            f"{who(quiet.ranks)} ran a backward under no_sync where {who(syncing.ranks)} reduced gradients.",
            f"{capital(tallies[0])}; {tallies[1]}."
            + "".join(f" `{at.code}` at {at.place} can skip one." for at in skips[:1]),
            "decide when to synchronise from a count that is the same on all ranks, and skip a batch on all or none.",
            [*((quiet.ranks, at) for at in skips[:1]), *_line_of(quiet, last)],
        )
    return None


def _trailing_evaluations(side: Side) -> int:
    """The forwards without gradients since training last ran."""
    return [*(step.grad for step in reversed(side.forwards)), True].index(True)


def generation(split: Split) -> Reason | None:
    for longer, shorter in split.pairs:
        ours, theirs = _trailing_evaluations(longer), _trailing_evaluations(shorter)
        if longer.purpose.startswith(("FSDP", "DTensor")) and ours > theirs > 0:
            loop = control.loop_left(split, longer, shorter)
            return Reason(
                "uneven-generation",
                f"{who(shorter.ranks)} stopped calling `{longer.forwards[-1].name}` after {count(theirs, 'forward')} "
                f"without gradients, and {who(longer.ranks)} went on.",
                "Every forward of a sharded model gathers from all ranks, so all must make as many calls, "
                "even when their sequences or evaluation sets differ in length.",
                "go on until every rank is done: all_reduce an 'unfinished' flag with ReduceOp.MAX at each step "
                "(in transformers, generate(synced_gpus=True)).",
                [(longer.ranks, loop[0])] if loop else [],
            )
    return None


def lone_forward(split: Split) -> Reason | None:
    for caller, other in split.pairs:
        if not _in_model(caller) or len(caller.forwards) <= len(other.forwards):
            continue
        step = caller.forwards[-1]
        # The others must have passed by this line altogether, not merely have run it less often.
        called_at = ev.user_frames(caller.stack_of(step))
        if any(ev.user_frames(other.stack_of(theirs)) == called_at for theirs in other.forwards):
            continue
        guard = control.guard_of(split, caller, other)
        sharded = step.wrapper == "FSDP"
        cause = "gathers parameters from" if sharded else "exchanges data with"
        return Reason(
            "lone-forward",
            f"only {who(caller.ranks)} called `{step.name}`{describe.at(caller.stack_of(step))}.",
            f"A call of this model {cause} every rank, also under no_grad."
            + (f" It depends on `{guard.code}` at {guard.place}." if guard else ""),
            "run it on every rank."
            if caller.purpose != "DDP buffer broadcast"
            else f"call the unwrapped model, `{step.name}.module`, when one rank evaluates, or run it on every rank.",
            [(caller.ranks, guard)] if guard else [],
        )
    return None


def skipped_backward(split: Split) -> Reason | None:
    for ran, skipped in split.pairs:
        # A side at an op that all ranks issue before each backward has not skipped it, only not come to it yet.
        usual = skipped.op and any(lines(op) == lines(skipped.op) for op in _before_backwards(ran))
        behind = ran.count("backward") > skipped.count("backward") and len(ran.forwards) <= len(skipped.forwards)
        if ran.purpose == "DDP gradients" and behind and not usual and not _in_model(skipped):
            guard = control.guard_of(split, ran, skipped)
            if guard is None and control.guard_of(split, skipped, ran):
                continue
            return Reason(
                "skipped-backward",
                f"{who(skipped.ranks)} skipped a backward that {who(ran.ranks)} ran.",
                "DDP reduces gradients during backward, so every rank has to run each one."
                + (f" It depends on `{guard.code}` at {guard.place}." if guard else ""),
                "call backward on `loss * 0` instead of skipping it, or all_reduce the decision to skip.",
                [(skipped.ranks, guard)] if guard else [],
            )
    return None


def _before_backwards(side: Side) -> list[Op]:
    """The ops between a forward and its backward."""
    steps = [step for step in side.steps if step.kind in ("forward", "backward")]
    spans = [(a.t, b.t) for a, b in pairwise(steps) if (a.kind, b.kind) == ("forward", "backward")][-3:]
    return [op for op in side.first.run.ops if any(start < op.start < end for start, end in spans)]


def extra_steps(split: Split) -> Reason | None:
    for longer, shorter in split.pairs:
        ours, theirs = len(longer.forwards), len(shorter.forwards)
        if _in_model(longer) and ours > theirs:
            return Reason(
                "uneven-steps",
                f"{who(longer.ranks)} began another step, while {who(shorter.ranks)} {split.doing(shorter)}.",
                f"{capital(who(longer.ranks))} ran {count(ours, 'forward')}, and {who(shorter.ranks)} {theirs}.",
                "check that all ranks have as many batches, resume from the same checkpoint, and decide together "
                "when to save, evaluate or stop.",
                _line_of(longer, longer.forwards[-1]),
            )
    return None
