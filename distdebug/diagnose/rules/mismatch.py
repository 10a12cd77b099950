"""Ops that pair up are not the same op."""

from collections.abc import Hashable, Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.reasons import arguments, explain
from distdebug.diagnose.split import Reason, Split
from distdebug.recording import signatures
from distdebug.recording.ops import Op
from distdebug.text.words import who


def find(job: Analysis) -> Iterator[Finding]:
    if not job.doomed and not job.over:
        return
    slot = next((slot for slot in job.differing_slots if slot.mismatched), None)
    if slot is None:
        return
    first = next(iter(slot.values()))
    ops: dict[int, Op | None] = dict(slot)
    ops.update({n: None for n in job.missing(first) if job.recording.has_ended(job.ranks[n])})
    split = Split.of(job, ops, _kind)
    odd, rest = split.odd, split.rest
    fallback = arguments.compare(split) or Reason(
        "different-op",
        f"{who(odd.ranks)} {_called(odd.op)} where {who(rest.ranks)} {_called(rest.op)}."
        if _called(odd.op) != _called(rest.op)
        else f"{who(odd.ranks)} and {who(rest.ranks)} are in two different calls of {first.call.op}.",
        f"Collectives pair up by their order in {describe.group_name(first.group)}, not by name or line.",
        "make every rank issue the same collectives in the same order.",
    )
    yield explain(split, "desync", fallback)


def _called(op: Op | None) -> str:
    return f"called {op.call.op}" if op else "finished"


def _kind(op: Op) -> Hashable:
    if op.call.op in signatures.TRANSFERS:
        return op.rank
    if op.call.op == "all_to_all":
        return op.call.op, op.call.dtype, op.call.sizes, op.call.expects
    return tuple(signatures.signature(op.call, op.rank, op.group).values())
