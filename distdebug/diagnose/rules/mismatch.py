"""Ops that pair up are not the same op."""

from collections.abc import Hashable, Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.reasons import arguments, explain
from distdebug.diagnose.situation import Situation
from distdebug.diagnose.split import Reason, Split
from distdebug.recording import contracts
from distdebug.recording.ops import Op
from distdebug.words import who


def find(situation: Situation) -> Iterator[Finding]:
    if not situation.doomed and not situation.over:
        return
    slot = next((slot for slot in situation.unlike_slots if waits.conflicts(slot)), None)
    if slot is None:
        return
    first = next(iter(slot.values()))
    ops: dict[int, Op | None] = dict(slot)
    ops.update({n: None for n in situation.missing(first) if situation.recording.has_ended(situation.ranks[n])})
    split = Split.of(situation, ops, _kind)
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
    if op.call.op in contracts.TRANSFERS:
        return op.rank
    if op.call.op == "all_to_all":
        return op.call.op, op.call.dtype, op.call.sizes, op.call.expects
    return tuple(contracts.terms(op.call, op.rank, op.group).values())
