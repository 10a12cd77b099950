"""What Flight Recorder dumps, or one look from `attach`, suggest when they prove no hang."""

from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.events import Stack, user_frames
from distdebug.recording.ops import Channel, Op
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import group_ranks, minority, paragraphs, who

_MOST_SIDES = 6
_WHOLE_BATCH = "A batch is unfinished as a whole, so check that each of its sends and recvs has its other end."
_WAITING_FILES = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/")


def _unmet(job: Analysis, rank: int) -> Op:
    return max(job.ranks[rank].waits_for, key=lambda op: bool(waits.missing(op, job.recording)))


@rule(
    "behind",
    "stuck",
    Stage.STALL,
    "In Flight Recorder dumps, ranks wait in an op that others had not issued.",
    order=20,
)
def behind(job: Analysis) -> Iterator[Explanation]:
    for stall in waits.stalls(job.recording) if job.recording.manifest.source == "dump" else ():
        if set(stall.awaited) & set(stall.waiting):
            continue
        latest = {rank: job.ranks[rank].ops[-1] for rank in stall.awaited if job.ranks[rank].ops}
        last = group_ranks(latest, lambda op: (op.call_key, op.seq))
        queued = group_ranks({rank: _unmet(job, rank) for rank in stall.waiting}, lambda op: id(op.slot))
        rows = [describe.op_row(ranks, op, "its last, which completed") for ranks, op in last[:_MOST_SIDES]]
        rows += [describe.op_row(ranks, op, "unfinished") for ranks, op in queued[:_MOST_SIDES]]
        yield Explanation(
            stall.awaited,
            f"{who(stall.waiting)} waited in {queued[0][1].call.op}, which {who(stall.awaited)} had not issued.",
            paragraphs(
                describe.table(rows),
                "A dump does not show if a rank was slow, stuck elsewhere, or finished. One that was taken earlier "
                "than the others looks the same.",
                _WHOLE_BATCH * (len(job.ranks[stall.waiting[0]].waits_for) > 1),
            ),
            f"see what {who(stall.awaited, 'does', 'do')} after that last op, with `distdebug attach` while it hangs, "
            "or by running it under `distdebug record`.",
            locate([(ranks, op.stack) for ranks, op in (*queued[:1], *last)]),
        )


@rule(
    "behind",
    "stuck",
    Stage.STALL,
    "In gloo's dumps, which show an op that timed out as done, some ranks had issued fewer collectives.",
    severity="warning",
    order=20,
)
def fewer_collectives(job: Analysis) -> Explanation | None:
    if job.recording.manifest.source != "dump" or waits.stalls(job.recording):
        return None
    latest: dict[Channel, dict[int, Op]] = {}
    for op in (op for rank in job.ranks for op in rank.ops if op.call.op not in TRANSFERS):
        latest.setdefault(op.channel, {})[op.rank] = op
    for ops in latest.values():
        (ranks, op), *ahead = sorted(group_ranks(ops, lambda op: op.seq), key=lambda side: side[1].seq)
        if ahead and "gloo" in op.group.backend:
            rest = [rank for some, _ in ahead for rank in some]
            following = next(iter(op.channel.slots.get(op.seq + 1, {}).values()), ahead[0][1])
            return Explanation(
                ranks,
                f"{who(ranks)} had issued fewer collectives in {describe.group_name(op.group)} than {who(rest)}.",
                paragraphs(
                    describe.table([describe.op_row(ranks, op, "its last"), describe.op_row(rest, following, "next")]),
                    "Either the later ones timed out, which gloo's dumps do not show, or the dumps were taken at "
                    "different moments.",
                ),
                f"if the job's output shows a timeout, see what {who(ranks, 'does', 'do')} after that last op.",
                locate([(rest, following.stack), (ranks, op.stack)]),
            )
    return None


@rule(
    "elsewhere",
    "stuck",
    Stage.STALL,
    "`attach` found that some ranks' stacks are not like the rest.",
    severity="warning",
    order=30,
)
def elsewhere(job: Analysis) -> Explanation | None:
    samples = {rank.number: rank.run.sample for rank in job.ranks if rank.run.sample}
    sides = sorted(group_ranks(samples, lambda it: user_frames(it.stack) or it.stack), key=lambda side: len(side[0]))
    if job.recording.manifest.source != "attach" or len(sides) < 2:
        return None
    # Ranks in a collective are only waiting, however few they are.
    outside = sorted(rank for ranks, it in sides for rank in ranks if not _is_waiting(it.stack))
    odd = outside if 0 < len(outside) < len(samples) else minority(ranks for ranks, _ in sides)
    rest = samples.keys() - set(odd)
    shown = sorted(sides, key=lambda side: side[0][0] not in odd)[:_MOST_SIDES]
    rows = [
        describe.row(ranks, it.stack, f"in {it.stack[-1].function}" if it.stack else "", describe.STATES[it.state])
        for ranks, it in shown
    ]
    return Explanation(
        odd,
        f"{who(odd, 'is', 'are')} somewhere else than {who(rest)}." if rest else f"{who(odd)} are in different places.",
        paragraphs(describe.table(rows), "This is one look at their stacks: it does not prove a hang."),
        f"find what led rank {shown[0][0][0]} to {describe.place(shown[0][1].stack)}, and attach again to see if it "
        "moves. Under `distdebug record`, the collectives show why.",
        locate([(ranks, it.stack) for ranks, it in shown]),
    )


def _is_waiting(stack: Stack) -> bool:
    return any(part in frame.file for frame in stack[-1:] for part in _WAITING_FILES)
