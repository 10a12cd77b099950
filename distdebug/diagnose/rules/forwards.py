"""The ranks called a distributed model different numbers of times, or only some asked for its full state."""

from itertools import takewhile

from distdebug.diagnose import branches, describe
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.events import Issuer, Role, user_frames
from distdebug.text.words import capital, count, who

# What was asked for, why that needs every rank, and what may stay on one rank.
_GATHERS = {
    (Issuer.CHECKPOINT, Role.STATE_DICT): (
        "a sharded model's state dict",
        "Each rank holds one shard",
        "the `torch.save`",
    ),
    (Issuer.DTENSOR, Role.FULL_TENSOR): ("a DTensor's full value", "Each rank holds one part", "the use of the result"),
    (Issuer.CHECKPOINT, Role.NONE): ("a distributed checkpoint", "The ranks plan and write it together", "the logging"),
}


@rule(
    "lone-state-dict",
    "desync",
    Stage.DIVERGENCE,
    "Only some ranks asked for a sharded model's state dict, a DTensor's full value or a distributed checkpoint.",
    order=20,
)
def lone_state_dict(divergence: Divergence) -> Explanation | None:
    for saver, other in divergence.pairs:
        ours, theirs = (_GATHERS.get((side.call.issuer, side.call.role)) for side in (saver, other))
        if ours and ours != theirs:
            what, why, rest = ours
            guard = branches.guard(divergence.job.source, saver, other)
            # A side that simply went on training is not at fault, even if it is no larger.
            breaks_tie = len(saver.ranks) == len(other.ranks) and other.call.role is Role.GRADIENTS
            return divergence.explain(
                f"only {who(saver.ranks)} asked for {what}.",
                f"{why}, so this is a collective even if only one rank wants the result.{branches.depends_on(guard)}",
                f"make the call on every rank, and keep only {rest} under `if rank == 0`.",
                [(saver.ranks, guard)] if guard else [],
                culprits=saver.ranks if breaks_tie else None,
            )
    return None


def _evaluations(side: Side) -> int:
    """Count the forwards without gradients since training last ran."""
    return sum(step.times for step in takewhile(lambda step: not step.grad, reversed(side.forwards)))


@rule(
    "uneven-generation",
    "desync",
    Stage.DIVERGENCE,
    "The ranks called a sharded model different numbers of times without gradients.",
    order=90,
)
def uneven_generation(divergence: Divergence) -> Explanation | None:
    for longer, shorter in divergence.peers:
        theirs = _evaluations(shorter)
        if longer.call.issuer in (Issuer.FSDP, Issuer.DTENSOR) and _evaluations(longer) > theirs > 0:
            return divergence.explain(
                f"{who(shorter.ranks)} stopped calling `{longer.forwards[-1].name}` after {count(theirs, 'forward')} "
                f"without gradients, and {who(longer.ranks)} went on.",
                "Every forward of a sharded model gathers from all ranks, so all must make as many calls, "
                "even when their sequences or evaluation sets differ in length.",
                "go on until every rank is done: all_reduce an 'unfinished' flag with ReduceOp.MAX at each step "
                "(in transformers, generate(synced_gpus=True)).",
                [(longer.ranks, at) for at, _ in branches.loops_left(divergence.job.source, longer, shorter)[:1]],
            )
    return None


@rule("lone-forward", "desync", Stage.DIVERGENCE, "Only some ranks called the wrapped model.", order=100)
def lone_forward(divergence: Divergence) -> Explanation | None:
    for caller, other, order in divergence.peers_now_and_earlier():
        if not caller.in_model or caller.forward_count <= other.forward_count:
            continue
        step = caller.forwards[-1]
        # The others must have passed by this line altogether, not merely have run it less often.
        if any(user_frames(other.stack_of(it)) == user_frames(caller.stack_of(step)) for it in other.forwards):
            continue
        guard = branches.guard(divergence.job.source, caller, other)
        exchange = "gathers parameters from" if step.wrapper == "FSDP" else "exchanges data with"
        return divergence.explain(
            f"only {who(caller.ranks)} called `{step.name}`{describe.at(caller.stack_of(step))}.",
            f"A call of this model {exchange} every rank, also under no_grad.{branches.depends_on(guard)}",
            f"call the unwrapped model, `{step.name}.module`, when one rank evaluates, or run it on every rank."
            if caller.call.role is Role.BUFFERS
            else "run it on every rank.",
            [(caller.ranks, guard)] if guard else [],
            order=order,
        )
    return None


@rule("uneven-steps", "desync", Stage.DIVERGENCE, "Some ranks began a step that the others did not.", order=150)
def uneven_steps(divergence: Divergence) -> Explanation | None:
    for longer, shorter in divergence.peers:
        ours, theirs = longer.forward_count, shorter.forward_count
        if longer.in_model and ours > theirs:
            return divergence.explain(
                f"{who(longer.ranks)} began another step, while {who(shorter.ranks)} {divergence.doing(shorter)}.",
                f"{capital(who(longer.ranks))} ran {count(ours, 'forward')}, and {who(shorter.ranks)} {theirs}.",
                "check that all ranks have as many batches, resume from the same checkpoint, and decide together "
                "when to save, evaluate or stop.",
                longer.place_of(longer.forwards[-1]),
            )
    return None
