"""Ranks wait for one that has nothing more to run."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.reasons import explain
from distdebug.diagnose.split import Reason, Split
from distdebug.recording.ops import Op
from distdebug.text.words import paragraphs, who


def _gone(job: Analysis, op: Op) -> list[int]:
    ranks = [job.ranks[number] for number in sorted(job.missing(op)) if number < len(job.ranks)]
    return [rank.number for rank in ranks if job.recording.has_ended(rank) and not rank.error]


def find(job: Analysis) -> Iterator[Finding]:
    for op in sorted(job.doomed.values(), key=lambda op: op.start):
        if gone := _gone(job, op):
            split = Split.of(job, {**op.slot, **dict.fromkeys(gone)}, lambda _: True)
            waiting = who(op.slot, "waits", "wait")
            fallback = Reason(
                "rank-finished",
                f"{who(gone)} finished, but {waiting} for {'it' if len(gone) == 1 else 'them'} in {op.call.op}.",
                "",
                "give every send one recv, with the same tag."
                if op.call.op in ("send", "recv")
                else f"look for a return or a branch that lets {who(gone)} pass by {describe.place(op.stack)}.",
            )
            yield explain(split, "desync", fallback)
            return


def never_matched(job: Analysis) -> Iterator[Finding]:
    """The program ended with an async collective that only some ranks issued. Between cells, that is legal."""
    if job.recording.run.cell:
        return
    for rank in job.ranks:
        for op in rank.unfinished.values():
            if op.call.op not in ("recv", "monitored_barrier") and not op.waited_since and (gone := _gone(job, op)):
                ranks = sorted(op.slot)
                yield Finding(
                    "desync",
                    "never-matched",
                    "warning",
                    min(ranks, gone, key=len) if len(ranks) != len(gone) else sorted(ranks + gone),
                    f"{who(ranks)} started {op.call.op}, and {who(gone)} finished without taking part.",
                    paragraphs(
                        describe.table([describe.op_row(ranks, op)]),
                        "Nothing waited for it, and it never completed.",
                    ),
                    "issue it on all the ranks that it involves, and call wait() on what it returns.",
                    locate([(ranks, op.stack)]),
                )
                return
