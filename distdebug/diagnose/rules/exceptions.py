"""A rank raised an exception."""

from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.rules import devices, fsdp, stuck
from distdebug.diagnose.translations import Translation, translate
from distdebug.recording import events as ev
from distdebug.text.words import capital, columns, group_ranks, paragraphs, who

_MOST_VARIANTS = 3


def find(job: Analysis) -> Iterator[Finding]:
    errors = {rank.number: rank.error for rank in job.ranks if rank.error}
    own = {n: e for n, e in errors.items() if e.type != "SystemExit" and not waits.lost_its_peer(e)}
    plain = {n: e for n, e in own.items() if not (devices.explains(e) or fsdp.explains(job.ranks[n]))}
    for ranks, error in group_ranks(plain, lambda error: (error.type, describe.innermost(error.stack))):
        translation = translate(error, ranks) or Translation(
            "exception", f"{who(ranks)} raised {describe.headline(error)}", "", _hint(job, ranks, error)
        )
        variants = group_ranks({rank: describe.headline(own[rank]) for rank in ranks})[1:]
        yield Finding(
            "crash",
            translation.rule,
            "error",
            ranks,
            translation.summary,
            paragraphs(
                translation.traceback or describe.exception(error),
                "\n".join(f"On {who(some)}: {text}" for some, text in variants[:_MOST_VARIANTS]),
                translation.why,
                _locals(ranks[0], error) if translation.rule == "exception" else "",
                job.victims(own),
            ),
            translation.hint,
            locate(
                [(ranks, stack) for stack in (error.worker_stack, error.stack, _root(error).stack)],
                [(ranks, frame) for frame in translation.telling],
            ),
        )


def _root(error: ev.Error) -> ev.Error:
    return _root(error.cause) if error.cause else error


def _locals(rank: int, error: ev.Error) -> str:
    frame = describe.innermost(error.stack)
    if not error.locals or frame is None:
        return ""
    where = "" if frame.function == "<module>" else f" in {frame.function}"
    return f"Variables{where} on rank {rank}:\n" + columns([[name, text] for name, text in error.locals.items()])


def _hint(job: Analysis, ranks: list[int], error: ev.Error) -> str:
    everyone = len(ranks) == len(job.recording.run.ranks)
    if error.type == "FileNotFoundError" and not everyone:
        return "if another rank writes this file, put a dist.barrier() between the write and the read."
    if error.type == "EOFError" and error.message == "EOF when reading a line":
        return "ranks have no keyboard, so input() gets nothing: pass the value as an argument."
    if error.type == "NameError" and job.recording.run.cell:
        return "ranks do not share the notebook's variables or imports: define the name in a cell, or job.push() it."
    if everyone:
        return f"start at {describe.place(error.stack)}; every rank that ran it failed there."
    others = [rank for rank in job.ranks if rank.started and rank.number not in ranks]
    if others and all(rank.stopped and not waits.stopped_in(rank) for rank in others):
        return f"start at {describe.place(error.stack)}. The other ranks were ended, and might have failed there too."
    return f"compare the inputs of {describe.place(error.stack)} on {who(ranks)} with the other ranks'."


def _quoted(stack: ev.Stack) -> str:
    frame = describe.innermost(stack)
    return f"{frame.place}: {frame.code}" if frame and frame.code else f"{describe.place(stack)}."


def lost_peers(job: Analysis) -> Iterator[Finding]:
    """The last resort: ranks lost a peer, and no other rule knows why."""
    errors = {rank.number: rank.error for rank in job.ranks if rank.error}
    for ranks, error in group_ranks(errors, lambda error: describe.innermost(error.stack)):
        ops = [op for rank in ranks for op in waits.stopped_in(job.ranks[rank])]
        failed_at = min(outcome.t for rank in ranks if (outcome := job.ranks[rank].run.outcome))
        arrived = {rank for op in ops for rank, theirs in op.slot.items() if theirs.start <= failed_at}
        late = sorted({rank for op in ops for rank in (*job.missing(op), *op.slot)} - arrived)
        # After a timeout, it is torchrun that ends the late rank.
        proven = late and any(map(waits.gave_up, errors.values()))
        if job.recording.unrecorded:
            proven = proven and not any(waits.stopped_in(job.ranks[rank]) for rank in late)
        if not proven and (job.recording.unrecorded or any(rank.stopped for rank in job.ranks)):
            return  # the peer was ended from outside, or is one of those without a record
        if not late:
            summary = f"{who(ranks)} lost contact with the other ranks."
            where = locate([(ranks, error.stack)])
            hint = "look in the other ranks' logs for what closed the connection."
            yield Finding("crash", "lost-peer", "error", ranks, summary, describe.exception(error), hint, where)
            return
        seen = {rank: it.stack for rank in late if (it := stuck.sighting(job.ranks[rank]))}
        stacks = group_ranks(seen, describe.innermost)[:_MOST_VARIANTS]
        yield Finding(
            "stuck",
            "timed-out",
            "error",
            late,
            f"{who(ranks)} gave up waiting for {who(late)}.",
            paragraphs(
                "\n".join(f"{capital(who(some, 'was', 'were'))} at {_quoted(stack)}" for some, stack in stacks),
                f"{capital(who(ranks))} raised:\n{describe.exception(error)}",
            ),
            f"find what held up {who(late)}. If it is meant to take so long, give init_process_group a longer "
            "`timeout`.",
            locate([*stacks, (ranks, error.stack)]),
        )
        return
