"""What can be said of a job that distdebug did not launch, when no hang can be proved."""

from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.rules.ends import last_seen
from distdebug.diagnose.rules.stuck import STATES
from distdebug.recording.events import Stack, user_frames
from distdebug.recording.model import SAMPLE_PERIOD
from distdebug.recording.ops import Channel, Op
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import group_ranks, paragraphs, who

_MOST_SIDES = 6


def vanished(job: Analysis) -> Iterator[Finding]:
    """Some ranks are gone without a word, and others outlived them."""
    gone = [rank for rank in job.ranks if rank.vanished]
    rest = [rank for rank in job.ranks if rank.started and not rank.vanished and not rank.finished]
    # One that outlived the rest did not end them. It is what SIGKILL leaves of a rank that ignored SIGTERM.
    ends = [end.t for rank in rest if (end := rank.run.outcome or rank.exited or rank.stopped)]
    if rest and len(ends) == len(rest):
        gone = [rank for rank in gone if rank.alive <= max(ends) + 2 * SAMPLE_PERIOD]
    if not gone or not rest or any(rank.stopped and rank.stopped.signal == "SIGINT" for rank in rest):
        return
    ranks, stack = [rank.number for rank in gone], last_seen(gone[0])
    yield Finding(
        "crash",
        "vanished",
        "error",
        ranks,
        f"{who(ranks)} ended abruptly, with no exception or signal on record.",
        paragraphs(
            (stack and f"Rank {ranks[0]} was last seen here:\n{describe.traceback(stack)}") or "",
            "That is how SIGKILL, a node that fails, or a full disk looks. SIGKILL's usual sender is the out-of-memory "
            "killer. A folder that was copied too early looks the same, and so does a crash in native code if the "
            "program has turned on faulthandler.",
            job.victims(ranks),
        ),
        "look for its exit code in the launcher's output, and for an out-of-memory kill in dmesg or sacct.",
        locate([(ranks, stack)]),
    )


def behind(job: Analysis) -> Iterator[Finding]:
    """In Flight Recorder's dumps, some ranks wait for others that have nothing in flight."""
    if job.recording.manifest.source != "dump":
        return
    stalls = waits.stalls(job.recording)
    if not stalls:
        yield from _ends_early(job)
    for stall in stalls:
        if set(stall.awaited) & set(stall.waiting):
            continue
        ranks = job.ranks
        last = group_ranks(
            {n: ranks[n].ops[-1] for n in stall.awaited if ranks[n].ops}, lambda op: (op.call_key, op.seq)
        )
        queued = group_ranks({n: ranks[n].waits_for[0] for n in stall.waiting}, lambda op: id(op.slot))
        rows = [describe.op_row(some, op, "its last, which completed") for some, op in last[:_MOST_SIDES]]
        rows += [describe.op_row(some, op, "unfinished") for some, op in queued[:_MOST_SIDES]]
        yield Finding(
            "stuck",
            "behind",
            "error",
            stall.awaited,
            f"{who(stall.waiting)} waited in {queued[0][1].call.op}, which {who(stall.awaited)} had not issued.",
            paragraphs(
                describe.table(rows),
                "A dump does not show if a rank was slow, stuck elsewhere, or finished. One that was taken earlier "
                "than the others looks the same.",
            ),
            f"see what {who(stall.awaited, 'does', 'do')} after that last op, with `distdebug attach` while it hangs, "
            "or by running it under `distdebug record`.",
            locate([(some, op.stack) for some, op in (*queued[:1], *last)]),
        )


def _ends_early(job: Analysis) -> Iterator[Finding]:
    """gloo's dumps show an op that timed out as done, so only the counts tell."""
    lasts: dict[Channel, dict[int, Op]] = {}
    for rank in job.ranks:
        for channel, op in {op.channel: op for op in rank.ops if op.call.op not in TRANSFERS}.items():
            lasts.setdefault(channel, {})[rank.number] = op
    for ops in lasts.values():
        (ranks, op), *ahead = sorted(group_ranks(ops, lambda op: op.seq), key=lambda side: side[1].seq)
        if ahead and "gloo" in op.group.backend:
            rest = [rank for some, _ in ahead for rank in some]
            following = next(iter(op.channel.slots.get(op.seq + 1, {}).values()), ahead[0][1])
            yield Finding(
                "stuck",
                "behind",
                "warning",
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
            return


def elsewhere(job: Analysis) -> Iterator[Finding]:
    """Among the stacks of a job that was attached to, a few are not like the rest."""
    if job.recording.manifest.source != "attach":
        return
    seen = {rank.number: rank.run.sample for rank in job.ranks if rank.run.sample}
    sides = sorted(group_ranks(seen, lambda it: user_frames(it.stack) or it.stack), key=lambda side: len(side[0]))
    if len(sides) < 2:
        return
    outside = [side for side in sides if not _in_distributed(side[1].stack)]
    tie = len(sides[-1][0]) == len(sides[-2][0])
    # Those in a collective are only waiting, however few they are.
    odd = outside if 0 < len(outside) < len(sides) else sides if tie else sides[:-1]
    ranks = sorted(rank for some, _ in odd for rank in some)
    rest = sorted(seen.keys() - set(ranks))
    shown = [*odd, *(side for side in sides if side not in odd)][:_MOST_SIDES]
    rows = [
        describe.row(some, it.stack, f"in {it.stack[-1].function}" if it.stack else "", STATES[it.state])
        for some, it in shown
    ]
    yield Finding(
        "stuck",
        "elsewhere",
        "warning",
        ranks,
        f"{who(ranks, 'is', 'are')} somewhere else than {who(rest)}."
        if rest
        else f"{who(ranks)} are in different places.",
        paragraphs(describe.table(rows), "This is one look at their stacks: it does not prove a hang."),
        f"find what led rank {odd[0][0][0]} to {describe.place(odd[0][1].stack)}, and attach again to see if it moves. "
        "Under `distdebug record`, the collectives show why.",
        locate([(some, it.stack) for some, it in shown]),
    )


def _in_distributed(stack: Stack) -> bool:
    return any(
        part in frame.file for frame in stack[-1:] for part in ("torch/distributed/", "torch/autograd/", "nn/parallel/")
    )
