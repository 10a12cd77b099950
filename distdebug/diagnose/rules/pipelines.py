"""The stages of a torch.distributed.pipelining schedule did not fit together, or one of them raised."""

import ast
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import permutations

from distdebug.diagnose import branches, describe, stages
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.failure import Failure, find_failures
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stacks import visits
from distdebug.recording import events as ev
from distdebug.recording.ops import Op
from distdebug.recording.signatures import CREATIONS, TRANSFERS
from distdebug.text import syntax
from distdebug.text.words import columns, count, group_ranks, listing, minority, ordinal, paragraphs, who

_TOO_FEW_ROWS = re.compile(r"Expecting \d+ arg_mbs|is smaller than num_chunks")
_WRAPPERS = {"DistributedDataParallel", "replicate", "FullyShardedDataParallel", "fully_shard"}
_SAME_BATCHES = (
    "drop the short batch with `drop_last=True` in every stage's DataLoader, or pad it to the size of the others."
)


def _line(job: Analysis, rank: int, site: int) -> ev.Frame | None:
    return describe.innermost(job.ranks[rank].sites[site])


def _step_of(failure: Failure) -> ev.PipelineStep | None:
    """Return the schedule's step that the exception left, if it left one."""
    return failure.first.run.last(ev.PipelineStep) if stages.is_in_step(failure.error.stack) else None


def _hung_step(divergence: Divergence) -> ev.PipelineStep | None:
    """Return a step in whose sends and recvs one of the sides is stuck."""
    waiting = (side.first for side in divergence.sides if side.call.issuer is ev.Issuer.PIPELINE)
    return next(filter(None, (rank.run.last(ev.PipelineStep) for rank in waiting)), None)


def _with_exception(found: Explanation, failure: Failure) -> Explanation:
    """Show the first exception that left a step. Other stages' then give the same finding, which counts once."""
    first = next(each for each in find_failures(failure.job) if _step_of(each))
    result = f"As a result, {who(first.ranks)} raised:\n{describe.brief_exception(first.error)}"
    return replace(found, evidence=paragraphs(found.evidence, result), family="crash")


# Schedules that disagree


@rule(
    "schedules-differ",
    "desync",
    Stage.DIVERGENCE,
    "A pipeline's stages disagree about the number of microbatches or stages, the schedule, or whether there is a "
    "backward.",
    order=15,
    title="Mismatch",
)
def schedules_differ(divergence: Divergence) -> Explanation | None:
    step = _hung_step(divergence)
    found = _disagreement(divergence.job, step.group, hung=True) if step else None
    return replace(found, evidence=paragraphs(found.evidence, divergence.job.victims([]))) if found else None


@rule("schedules-differ", "desync", Stage.EXCEPTION, "They hang, or one of them raises.", order=25, title="Mismatch")
def schedules_differ_and_raise(failure: Failure) -> Explanation | None:
    step = _step_of(failure)
    found = _disagreement(failure.job, step.group, hung=False) if step else None
    return _with_exception(found, failure) if found else None


def _disagreement(job: Analysis, group: tuple[int, ...], *, hung: bool) -> Explanation | None:
    for steps in stages.paired_steps(job, group):
        if found := _misplaced(job, steps):
            return found
        for describe_step, why, hint in _TERMS if hung else _TERMS[:-1]:
            sides = group_ranks(steps, describe_step)
            if len(sides) > 1:
                said = [f"{describe_step(step)} on {stages.named(job, ranks)}" for ranks, step in sides]
                nth = sides[0][1].nth
                return quoting(
                    minority(ranks for ranks, _ in sides),
                    f"the schedules disagree{f' in their {ordinal(nth)} step' * (nth > 1)}: {said[0]}, but "
                    f"{listing(said[1:], 3)}.",
                    why,
                    hint,
                    [_line(job, ranks[0], getattr(step, at)) for at in ("made", "site") for ranks, step in sides],
                )
    return None


_TERMS: tuple[tuple[Callable[[ev.PipelineStep], str], str, str], ...] = (
    (
        lambda step: f"num_stages={len(step.ranks)}",
        "Each stage works out from `num_stages` whether it is the last, and to whom it sends.",
        "pass the same `num_stages` to every PipelineStage.",
    ),
    (
        lambda step: count(step.microbatches, "microbatch"),
        "Each stage works out its sends and recvs from its own schedule, and PyTorch does not compare them.",
        "pass the same `n_microbatches` to the schedule on every rank.",
    ),
    (
        lambda step: "a `loss_fn`" if step.has_loss else "no `loss_fn`",
        "A schedule with no `loss_fn` runs no backward, so it neither sends nor receives gradients.",
        "pass `loss_fn` to the schedule on every rank, although only the last stage calls it.",
    ),
    (
        lambda step: "step()" if step.backward else "eval()",
        "eval() runs no backward, so it neither sends nor receives gradients. Steps pair up by their count.",
        "take the same number of training steps on every stage, and then call eval() on all of them.",
    ),
    # Last, because two kinds of schedule can fit together. They are blamed only for a hang.
    (
        lambda step: step.schedule,
        "Each kind of schedule has its own order of sends and recvs.",
        "use the same kind of schedule on every rank.",
    ),
)


def _misplaced(job: Analysis, steps: stages.Steps) -> Explanation | None:
    wrong = {rank: stage for rank, step in steps.items() for stage in step.stages if step.ranks[stage] != rank}
    if not wrong:
        return None
    rank, stage = min(wrong.items())
    step = steps[rank]
    made = job.source.search(job.ranks[rank].sites[step.made], lambda it: {"PipelineStage", "build_stage"} & it.calls)
    return quoting(
        sorted(wrong),
        f"rank {rank} runs stage {stage}, but the schedule expects that stage on rank {step.ranks[stage]}.",
        f"{step.schedule} places the stages by the order of the ranks in their group, and sends tensors accordingly.",
        "take `stage_index` from the rank within the pipeline's group, and pass that group to PipelineStage.",
        [*made[:1], _line(job, rank, step.made), _line(job, rank, step.site)],
    )


# Microbatches that do not fit the buffers


@rule(
    "microbatch-shape",
    "desync",
    Stage.DIVERGENCE,
    "A microbatch does not fit the next stage's buffer, as after a short last batch.",
    order=16,
    title="Mismatch",
)
def microbatch_shape(divergence: Divergence) -> Explanation | None:
    step = _hung_step(divergence)
    return _misfit(divergence.job, step.group) if step else None


@rule("microbatch-shape", "desync", Stage.EXCEPTION, "The stages hang, or one raises.", order=26, title="Mismatch")
def microbatch_shape_raises(failure: Failure) -> Explanation | None:
    job, step, error = failure.job, _step_of(failure), failure.error
    if step is None:
        return None
    if found := _misfit(job, step.group, since=step.nth):
        return _with_exception(found, failure)
    if _TOO_FEW_ROWS.search(error.message):
        fault, why = f"has fewer samples than its {count(step.microbatches, 'microbatch')}", ""
        hint = _SAME_BATCHES if step.nth > 1 else "make the batch size a multiple of `n_microbatches`."
    elif step.batch != step.first_batch and error.type.startswith("Pipelining"):  # torch's own check of the shapes
        fault, (why, hint) = "has a new shape", _why_misfit(step)
    else:
        return None
    summary = f"the {ordinal(step.nth)} batch of {stages.named(job, failure.ranks)} {fault}."
    return replace(failure.explain(summary, why, hint, causes=_loaders(job, failure.ranks[0])), family="crash")


@rule(
    "microbatch-shape",
    "silent",
    Stage.FINISHED,
    "A microbatch filled only part of the next stage's buffer, and the job went on.",
    order=10,
)
def microbatch_shape_unnoticed(job: Analysis) -> Explanation | None:
    found = _misfit(job, [rank.number for rank in job.ranks if job.topology.stages(rank.number)])
    stale = "The rest of the buffer still held an earlier microbatch, which the stage then computed with."
    return replace(found, evidence=paragraphs(found.evidence, stale)) if found else None


def _misfit(job: Analysis, ranks: Iterable[int], since: int = 0) -> Explanation | None:
    """Explain the first send that its recv has no fitting buffer for, from the step `since` on."""
    sends = [op for rank in ranks for op in job.ranks[rank].run.ops if op.call.microbatch and op.call.op == "send"]
    for send in sorted(sends, key=lambda op: op.start):
        recv = next((op for op in send.slot.values() if op is not send), None)
        if recv and recv.call.microbatch and describe.tensors(send.call) != describe.tensors(recv.call):
            taken = [it for it in job.ranks[send.rank].run.events(ev.PipelineStep) if it.t <= send.start]
            if taken and taken[-1].nth >= since:
                return _explain_misfit(job, send, recv, taken[-1])
    return None


def _explain_misfit(job: Analysis, send: Op, recv: Op, step: ev.PipelineStep) -> Explanation:
    sent, expected = send.call.microbatch, recv.call.microbatch
    assert sent and expected
    paired = next(steps for steps in stages.paired_steps(job, step.group) if steps.get(send.rank) is step)
    why, hint = _why_misfit(paired.get(step.ranks[0], step))
    return quoting(
        [send.rank],
        f"in the {ordinal(step.nth)} step, stage {sent.stage} (rank {send.rank}) sends {describe.tensors(send.call)} "
        f"in the {sent.direction} of microbatch {sent.index}, but stage {expected.stage} (rank {recv.rank}) expects "
        f"{describe.tensors(recv.call)}.",
        why,
        hint,
        [describe.innermost(send.stack), describe.innermost(recv.stack), *_loaders(job, send.rank)],
    )


def _why_misfit(step: ev.PipelineStep) -> tuple[str, str]:
    """Say why a microbatch had another shape, and what to try, from the first stage's step."""
    sized = "Each stage sizes its buffers once, for the first microbatch."
    changed = next(((a, b) for a, b in zip(step.batch, step.first_batch, strict=False) if a != b), None)
    if changed:
        now, first = changed
        why = f"{sized} The first batch was {list(first)}, and this one is {list(now)}."
        if now[1:] != first[1:]:
            return why, "pad every batch to one fixed shape, and not only to its own longest sample."
        return why, _SAME_BATCHES if now < first else "give every batch the same number of samples."
    rows = step.batch[0][0] if step.batch and step.batch[0] else 0
    if rows % step.microbatches:
        return (
            f"{sized} A batch of {rows} does not split into {step.microbatches} equal microbatches.",
            "make the batch size a multiple of `n_microbatches`.",
        )
    return (
        "Each stage sizes its buffers once: from its `input_args`, or else for the first microbatch.",
        "make `input_args` one microbatch of the previous stage's output, or leave it out; and pad any output whose "
        "shape depends on the data.",
    )


def _loaders(job: Analysis, rank: int) -> list[ev.Frame]:
    """Return the line that made the DataLoader, if the rank iterates over one and the source has only one."""
    passes = [step for step in job.ranks[rank].run.all_steps if step.kind == "loader"]
    made = (
        job.source.search(job.ranks[rank].sites[passes[-1].site], lambda it: "DataLoader" in it.calls) if passes else []
    )
    return made if len(made) == 1 else []


# Stages that went different ways


@rule(
    "stage-only-collective",
    "desync",
    Stage.DIVERGENCE,
    "One stage of a pipeline called a collective whose group holds other stages too.",
    order=34,
)
def stage_only_collective(divergence: Divergence) -> Explanation | None:
    job, stages_of = divergence.job, divergence.job.topology.stages
    for side, other in permutations(divergence.sides[:8], 2):
        op, own, theirs = side.op, stages_of(side.first.number), stages_of(other.first.number)
        if op is None or op.call.issuer is not ev.Issuer.USER or op.call.op in (*TRANSFERS, *CREATIONS):
            continue
        if not own or not theirs or own == theirs or other.first.number not in op.group.members:
            continue
        # A line that the other stage has run is not meant for one stage, and its own call may be the other half.
        shared = visits(other.first, op)
        if shared or (other.call.issuer is ev.Issuer.USER and branches.guard(job.source, other, side)):
            continue
        if (guard := branches.guard(job.source, side, other)) and all(stages_of(rank) == own for rank in side.ranks):
            step = side.first.run.last(ev.PipelineStep)
            last = ", the last," if step and len(step.ranks) - 1 in own else ""
            peers = [rank.number for rank in job.ranks if stages_of(rank.number) == own]
            found = divergence.explain(
                f"only {stages.named(job, side.ranks)}{last} called {op.call.via or op.call.op}, but its group holds "
                "other stages too.",
                f"The call ends only when every rank of {describe.group_name(op.group)} has made it."
                f"{branches.depends_on(guard)}",
                f"pass a `group` of only that stage's ranks ({who(peers)}), such as the mesh's data-parallel group, or "
                "call it on every stage."
                if len(peers) > 1
                else "remove it, since no other rank runs that stage, or call it on every stage. To give the other "
                "stages the loss, broadcast it from the last.",
                [(side.ranks, guard)],
            )
            return replace(found, ranks=side.ranks)
    return None


@rule(
    "stage-only-collective",
    "desync",
    Stage.DIVERGENCE,
    "Or DDP or FSDP wraps a stage in such a group.",
    order=17,
)
def stages_as_replicas(divergence: Divergence) -> Explanation | None:
    job, stages_of = divergence.job, divergence.job.topology.stages
    for op in (side.op for side in divergence.sides if side.op and stages.is_in_step(side.stack)):
        held = {stages_of(rank) for rank in op.group.members} - {()}
        if op.call.issuer not in (ev.Issuer.DDP, ev.Issuer.FSDP) or len(held) < 2:
            continue
        library = op.call.issuer.value
        peers = [rank.number for rank in job.ranks if stages_of(rank.number) == stages_of(op.rank)]
        wrapped = job.source.search(op.stack, lambda it: _WRAPPERS & it.calls)[:1]
        found = divergence.explain(
            f"{library} wraps {stages.named(job, [op.rank])} in {describe.group_name(op.group)}, which holds other "
            "stages too.",
            f"{library} takes the ranks of its group to hold the same layers, and to run them at the same time. "
            "Stages hold different layers, and take turns."
            + "".join(f" The model is wrapped at {at.place}." for at in wrapped),
            f"give {library} only the ranks that run the same stage ({who(peers)} for this one), as its "
            "`process_group` or `mesh`."
            if len(peers) > 1
            else f"remove {library}, since no other rank runs that stage.",
            [(list(op.group.members), at) for at in wrapped],
        )
        return replace(found, ranks=sorted(op.group.members))
    return None


@rule(
    "skipped-pipeline-step",
    "desync",
    Stage.DIVERGENCE,
    "Some stages of a pipeline called the schedule's `step` less often than the others.",
    order=35,
)
def skipped_pipeline_step(divergence: Divergence) -> Explanation | None:
    job, ahead = divergence.job, _hung_step(divergence)
    if ahead is None:
        return None
    latest = stages.latest_steps(job, ahead.group)
    counts = {rank: latest[rank].nth if rank in latest else 0 for rank in ahead.group}
    outside = (side for side in divergence.sides if not stages.is_in_step(side.stack))
    side = next((it for it in outside if any(counts.get(rank, ahead.nth) < ahead.nth for rank in it.ranks)), None)
    # A transfer of the program's own may be what keeps the stage from its next step.
    if side is None or side.call.op in TRANSFERS:
        return None
    rank = next(rank for rank in side.ranks if rank in counts)
    behind = [each for each, taken in counts.items() if taken == counts[rank]]
    waiting = next(each for each, step in latest.items() if step is ahead)
    stack = job.ranks[rank].sites[latest[rank].site] if rank in latest else job.ranks[waiting].sites[ahead.site]
    why, hint, causes = _why_fewer_steps(job, rank, waiting, stack)
    table = columns([[stages.named(job, ranks), count(n, "step")] for ranks, n in group_ranks(counts)[:8]])
    found = divergence.explain(
        f"{stages.named(job, behind)} took {count(counts[rank], 'step')} and {divergence.doing(side)}, but "
        f"{stages.named(job, [waiting])} waits for it in its {ordinal(ahead.nth)}.",
        paragraphs(f"The schedule's steps that were begun:\n{table}", why),
        hint,
        [(behind, at) for at in (*causes, describe.innermost(stack)) if at],
    )
    return replace(found, ranks=behind)


def _why_fewer_steps(job: Analysis, behind: int, ahead: int, stack: ev.Stack) -> tuple[str, str, list[ev.Frame]]:
    source = job.source
    together = "decide it on all stages together: all_reduce a flag in the pipeline's group, and {} on every rank."
    steps = [job.ranks[rank].run.all_steps for rank in (behind, ahead)]
    batches = [sum(step.times for step in each if step.kind == "batch") for each in steps]
    ran_out = [step.kind for step in steps[0] if step.kind in ("batch", "exhausted")][-1:]
    if 0 < batches[0] < batches[1] and ran_out == ["exhausted"]:
        return (
            f"Its DataLoader ran out after {count(batches[0], 'batch')}, and rank {ahead}'s has given {batches[1]}.",
            "give a pipeline's stages the same batches: split the data by the data-parallel rank, not the global one.",
            _loaders(job, behind),
        )
    if skips := branches.skips_around(source, stack):
        return (
            f"The loop can `continue` after `{skips[0].code}` at {skips[0].place}. Steps pair up by their count, so "
            "after a skip the last stage compares each output with the target of another batch.",
            together.format("skip the batch"),
            skips[:2],
        )
    for frame in reversed(ev.user_frames(stack)):
        for loop in (node for node in reversed(source.enclosing(frame)) if isinstance(node, syntax.LOOPS)):
            if exits := branches.jumps(source, frame, loop, (ast.Break, ast.Return)):
                why = f"It can leave the loop after `{exits[0].code}` at {exits[0].place}."
                return why, together.format("stop"), exits[:2]
    return (
        "Each stage needs its neighbours in every step, also a stage that has no data of its own.",
        "call the schedule's step() equally often on every stage; those in the middle call it with no arguments.",
        [],
    )


@rule(
    "exception",
    "crash",
    Stage.EXCEPTION,
    "In a pipeline, names the stage, the microbatch and the direction.",
    order=99,
)
def stage_exception(failure: Failure) -> Explanation | None:
    job, step, error = failure.job, _step_of(failure), failure.error
    if step is None:
        return None
    # A stage wraps what its model raises in an error that says only "failed to run forward".
    if error.cause and error.explicit_cause and not error.stack[-1].user:
        error = error.cause
    failed, part = failure.first.run.last(ev.StageFailed), ""
    hint = "compare what this stage is given with what its model and `loss_fn` expect."
    if failed and failed.t > step.t:
        microbatch = failed.microbatch
        doing = "loss" if failed.in_loss else "forward" if microbatch.direction == "forward" else "backward"
        part = f"the {doing} of microbatch {microbatch.index} of "
    if "target required" in error.message or (failed and failed.in_loss and "'NoneType'" in error.message):
        hint = "pass `target=` to step() on the last stage."
    elif (frame := describe.innermost(error.stack)) and frame.user and frame != _line(job, failure.ranks[0], step.site):
        hint = f"start at {frame.place}."
    variables = columns(list(failure.error.locals.items()))
    return failure.explain(
        f"{stages.named(job, failure.ranks)} raised in {part}its {ordinal(step.nth)} step: {describe.headline(error)}",
        variables and f"Variables on rank {failure.ranks[0]}:\n{variables}",
        hint,
    )
