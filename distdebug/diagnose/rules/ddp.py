"""The ranks gave DDP different models, or did not all reduce their gradients."""

from itertools import accumulate, pairwise

from distdebug.diagnose import branches, describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stacks import lines
from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.text.words import capital, columns, count, group_ranks, listing, minority, paragraphs, who

_MOST_DIFFERENCES = 5


@rule("different-models", "desync", Stage.SETUP, "The ranks gave DDP different models.", title="Mismatch")
def different_models(job: Analysis) -> Explanation | None:
    # Names may differ harmlessly, so this only explains a job that has stopped in DDP's constructor.
    stopped = [rank for rank in job.ranks if rank.number in job.hung or rank.error]
    first = next((rank for rank in stopped if rank.run.ops and rank.run.ops[-1].call.role is ev.Role.SETUP), None)
    if first is None or (latest := first.run.last(ev.Model)) is None:
        return None
    built = {rank.number: [m for m in rank.run.events(ev.Model) if m.group == latest.group] for rank in job.ranks}
    index = len(built[first.number]) - 1
    models = {rank: each[index] for rank, each in built.items() if index < len(each)}
    sides = sorted(group_ranks(models, lambda model: tuple(model.tensors.values())), key=lambda side: len(side[0]))
    if len(sides) < 2:
        return None
    (odd_ranks, odd), (usual_ranks, usual) = sides[0], sides[-1]
    stacks = [(ranks, job.ranks[ranks[0]].sites[model.site]) for ranks, model in sides]
    rows = [describe.row(ranks, stack, count(len(models[ranks[0]].tensors), "tensor")) for ranks, stack in stacks]
    differences = _differences(odd.tensors, usual.tensors)[:_MOST_DIFFERENCES]
    return Explanation(
        minority(ranks for ranks, _ in sides),
        f"{who(odd_ranks)} gave DDP a different model from {who(usual_ranks)}.",
        paragraphs(describe.table(rows), columns([["", who(odd_ranks), who(usual_ranks)], *differences])),
        "build the model from values that every rank shares, not from its own shard of the data or a set's order.",
        locate(stacks),
    )


def _differences(odd: dict[str, str], usual: dict[str, str]) -> list[list[str]]:
    if names := [name for name in usual | odd if odd.get(name) != usual.get(name)]:
        return [[name, *(side.get(name, "absent or frozen") for side in (odd, usual))] for name in names]
    return [["in this order:", ours, theirs] for ours, theirs in zip(odd, usual, strict=True) if ours != theirs]


@rule(
    "unused-parameters",
    "crash",
    Stage.EXCEPTION,
    "DDP raised because some parameters got no gradient in the step before. Gives their names.",
)
def unused_parameters_error(failure: Failure) -> Explanation | None:
    if "Expected to have finished reduction in the prior iteration" not in failure.error.message:
        return None
    names = listing(failure.error.parameters) or "some parameters"
    return failure.explain(
        f"on {who(failure.ranks)}, {names} got no gradient in the step before.",
        "DDP reduces gradients only once every parameter has one, and notices at the next forward that it never did. "
        "A branch skipped them, or their output did not reach the loss.",
        "make the loss depend on them in every step, freeze them with requires_grad_(False) before wrapping, "
        "or pass find_unused_parameters=True to DDP.",
        traceback=describe.brief_exception(failure.error),
    )


@rule("ready-twice", "crash", Stage.EXCEPTION, "DDP raised because a parameter got two gradients in one step.")
def ready_twice(failure: Failure) -> Explanation | None:
    if "Expected to mark a variable ready only once" not in failure.error.message:
        return None
    name = listing(failure.error.parameters) or "a parameter"
    return failure.explain(
        f"on {who(failure.ranks)}, {name} got a gradient twice in one DDP step.",
        "That happens when reentrant checkpointing runs a layer more than once, when a parameter is also used "
        "outside the DDP model's forward, or when one forward is followed by two backwards.",
        "checkpoint with use_reentrant=False, move the other use into forward, or pass static_graph=True to DDP.",
        traceback=describe.brief_exception(failure.error),
    )


def _unused(side: Side, other: Side) -> tuple[str, ...] | None:
    """Return what `side`'s last backward left without a gradient, if `other` is waiting to reduce gradients."""
    unused = side.first.run.last(ev.UnusedParameters)
    is_last = unused and side.forwards and unused.t >= side.forwards[-1].t
    return unused.parameters if unused and is_last and other.call.is_ddp_reduction else None


@rule(
    "unused-parameters",
    "desync",
    Stage.DIVERGENCE,
    "Some parameters got no gradient on a rank, so DDP did not reduce there.",
    order=60,
)
def unused_parameters(divergence: Divergence) -> Explanation | None:
    for side, other in divergence.peers:
        if names := _unused(side, other):
            return divergence.explain(
                f"on {who(side.ranks)}, {listing(names)} got no gradient.",
                f"DDP reduces gradients only when all are ready, so {who(side.ranks)} "
                f"{divergence.doing(side)} without.",
                "make the loss depend on every parameter, or pass find_unused_parameters=True to DDP.",
                side.place_of(side.forwards[-1]),
                side.ranks,
            )
    return None


@rule("skipped-backward", "desync", Stage.DIVERGENCE, "A rank's loss did not come from the model.", order=60)
def detached_loss(divergence: Divergence) -> Explanation | None:
    for side, other in divergence.peers:
        if _unused(side, other) == ():
            return divergence.explain(
                f"on {who(side.ranks)}, backward reached none of the model's parameters.",
                "Its loss did not come from the model's output, so DDP did not reduce gradients there.",
                "where there is nothing to learn, use `output.sum() * 0` as the loss, not a new tensor.",
                side.place_of(side.forwards[-1]),
                side.ranks,
            )
    return None


@rule(
    "no-sync-out-of-step",
    "desync",
    Stage.DIVERGENCE,
    "Some ranks ran a backward under `no_sync` where the others reduced gradients.",
    order=80,
)
def no_sync_out_of_step(divergence: Divergence) -> Explanation | None:
    for quiet, syncing in divergence.peers:
        ours, theirs = ([step for step in side.forwards if step.grad] for side in (quiet, syncing))
        flags, their_flags = _no_sync_by_number(ours), _no_sync_by_number(theirs)
        at_first_difference = next((flag for nth, flag in flags.items() if their_flags.get(nth, flag) != flag), False)
        if not (at_first_difference or (ours and ours[-1].no_sync and syncing.in_model)):
            continue
        totals = [sum(step.times for step in steps) for steps in (ours, theirs)]
        tallies = (
            f"{who(side.ranks)} ran {count(total, 'micro-batch')} and "
            f"synchronised {sum(step.times for step in steps if not step.no_sync)}"
            for side, steps, total in zip((quiet, syncing), (ours, theirs), totals, strict=True)
        )
        last = [step for step in quiet.forwards if step.no_sync][-1]
        skips = branches.skips_around(divergence.job.source, quiet.stack_of(last))[: totals[0] != totals[1]]
        return divergence.explain(
            f"{who(quiet.ranks)} ran a backward under no_sync where {who(syncing.ranks)} reduced gradients.",
            f"{capital('; '.join(tallies))}." + "".join(f" `{at.code}` at {at.place} can skip one." for at in skips),
            "decide when to synchronise from a count that is the same on all ranks, and skip a batch on all or none.",
            [*((quiet.ranks, at) for at in skips), *quiet.place_of(last)],
        )
    return None


def _no_sync_by_number(forwards: list[ev.Step]) -> dict[int, bool]:
    numbers = accumulate(step.times for step in forwards)
    return {nth: step.no_sync for nth, step in zip(numbers, forwards, strict=True) if not step.folded}


@rule("skipped-backward", "desync", Stage.DIVERGENCE, "Some ranks skipped a backward that the others ran.", order=120)
def skipped_backward(divergence: Divergence) -> Explanation | None:
    source = divergence.job.source
    for ran, skipped in divergence.peers:
        behind = ran.count("backward") > skipped.count("backward") and _trained(ran) <= _trained(skipped)
        if not (ran.call.is_ddp_reduction and behind) or skipped.in_model:
            continue
        # A side at an op that all ranks issue before each backward has not skipped it, only not come to it yet.
        if skipped.op and lines(skipped.op) in map(lines, _ops_before_backwards(ran)):
            continue
        guard = branches.guard(source, ran, skipped)
        if guard or not branches.guard(source, skipped, ran):
            return divergence.explain(
                f"{who(skipped.ranks)} skipped a backward that {who(ran.ranks)} ran.",
                "DDP reduces gradients during backward, so every rank has to run each one."
                + branches.depends_on(guard),
                "all_reduce the decision to skip, so that every rank skips that step. Or take the whole step with "
                "`loss * 0`, if the loss is finite.",
                [(skipped.ranks, guard)] if guard else [],
            )
    return None


def _trained(side: Side) -> int:
    """Count the forwards that a backward can follow. One rank may also have evaluated."""
    return sum(step.times for step in side.forwards if step.grad)


def _ops_before_backwards(side: Side) -> list[Op]:
    steps = [step for step in side.steps if step.kind in ("forward", "backward") and not step.folded]
    gaps = [(a.t, b.t) for a, b in pairwise(steps) if (a.kind, b.kind) == ("forward", "backward")][-3:]
    return [op for op in side.first.run.ops if any(start < op.start < end for start, end in gaps)]
