"""The ranks are in the same kind of op, and gave it different arguments."""

import ast
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.divergence import WEAK, Divergence
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Check, Stage, rule
from distdebug.diagnose.stacks import lines
from distdebug.recording.events import Call, user_frames
from distdebug.recording.ops import Op, Slot
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import unit_name, who


@dataclass(frozen=True)
class _Calls:
    """The two sides' versions of one call."""

    divergence: Divergence
    odd: Call
    rest: Call
    order: int | None

    def explain(self, ours: object, theirs: object, why: str, hint: str) -> Explanation:
        odd, rest = self.divergence.odd.ranks, self.divergence.rest.ranks
        summary = f"{who(odd)} gave {self.odd.op} {ours}, and {who(rest)} {theirs}."
        return self.divergence.explain(summary, why, hint, order=self.order)


def _same_call(divergence: Divergence) -> _Calls | None:
    odd, rest = divergence.odd.op, divergence.rest.op
    if odd is None or rest is None or odd is rest or odd.slot is not rest.slot:
        return None
    libraries = [{f.function for f in op.stack if not f.user and "c10d" not in f.file} for op in (odd, rest)]
    kinds = [(call.op, call.issuer, call.role, call.unit, call.via) for call in (odd.call, rest.call)]
    if kinds[0] != kinds[1] or libraries[0] != libraries[1]:
        return None
    # From different lines, the arguments probably differ because the calls are different ones.
    return _Calls(divergence, odd.call, rest.call, None if lines(odd) == lines(rest) else WEAK)


def _mismatch(id: str, help: str) -> Callable[[Check], Check]:
    return rule(id, "desync", Stage.DIVERGENCE, help, title="Mismatch")


@_mismatch("different-models", "An FSDP unit has different parameters on some ranks.")
def different_units(divergence: Divergence) -> Explanation | None:
    calls = _same_call(divergence)
    if not (calls and calls.odd.unit) or (calls.odd.sizes, calls.odd.dtype) == (calls.rest.sizes, calls.rest.dtype):
        return None
    odd, rest = divergence.odd.ranks, divergence.rest.ranks
    return divergence.explain(
        f"{unit_name(calls.odd.unit)} is not the same on {who(odd)} as on {who(rest)}.",
        "FSDP shards each unit across the ranks, so its parameters need one size and dtype on all.",
        "build the model from values that every rank shares, such as a vocabulary size sent from rank 0.",
        order=calls.order,
    )


@_mismatch("different-root", "The ranks named different roots for a broadcast, reduce, gather or scatter.")
def different_root(divergence: Divergence) -> Explanation | None:
    if not (calls := _same_call(divergence)) or calls.odd.root == calls.rest.root:
        return None
    name = "src" if calls.odd.op in ("broadcast", "scatter") else "dst"
    return calls.explain(
        f"{name}={calls.odd.root}",
        f"{name}={calls.rest.root}",
        "All ranks must name the same root.",
        f"pass one `{name}` everywhere. It is a global rank, in a subgroup too.",
    )


@_mismatch("different-dtype", "Ops that pair up have different dtypes. Moving data as `uint8` is allowed.")
def different_dtype(divergence: Divergence) -> Explanation | None:
    if divergence.odd.call.dtype == divergence.rest.call.dtype:
        return None
    if not (calls := _same_call(divergence)):
        return _transfer(divergence)
    return calls.explain(
        calls.odd.dtype,
        calls.rest.dtype,
        "Each rank would read the others' bytes as its own dtype.",
        "give the tensor an explicit dtype. `torch.tensor(0)` is int64, and `torch.tensor(0.5)` float32.",
    )


@_mismatch("different-reduce-op", "The ranks passed different `ReduceOp`s.")
def different_reduce_op(divergence: Divergence) -> Explanation | None:
    if not (calls := _same_call(divergence)) or calls.odd.reduce == calls.rest.reduce:
        return None
    return calls.explain(
        f"ReduceOp.{calls.odd.reduce}",
        f"ReduceOp.{calls.rest.reduce}",
        "The result would be a mixture of the two, with no error.",
        "pass the same `op` on every rank.",
    )


@_mismatch(
    "different-shape",
    "Ops that pair up have different sizes. This includes all_to_all's splits, and a recv whose buffer is too small, "
    "or under NCCL too large.",
)
def different_shape(divergence: Divergence) -> Explanation | None:
    if not (calls := _same_call(divergence)):
        return _transfer(divergence)
    odd, rest = calls.odd, calls.rest
    if odd.op == "all_to_all":
        return _splits(calls, divergence.ops[0].slot)
    if odd.sizes == rest.sizes:
        return None
    if odd.shapes == rest.shapes:
        return calls.explain(
            f"buffers of {list(odd.sizes)} elements",
            list(rest.sizes),
            "The list of parts must be the same on every rank.",
            "make one buffer for each rank of the group, each the size of that rank's tensor.",
        )
    if "gather" not in odd.op and _is_in_loop_over_mapping(divergence):
        return calls.explain(
            describe.tensors(odd),
            describe.tensors(rest),
            f"{odd.op} needs the same number of elements from every rank. This one is in a loop over a mapping, whose "
            "order may differ between ranks. It does if the keys come from a set.",
            "loop over sorted(...) keys, and give every rank the same keys and the same shape for each.",
        )
    return calls.explain(
        describe.tensors(odd),
        describe.tensors(rest),
        f"{odd.op} needs the same number of elements from every rank.",
        "pad to a size that all ranks agree on (all_reduce it with ReduceOp.MAX first), or use all_gather_object."
        if "gather" in odd.op
        else "give the tensor the same shape on every rank; send the shape first if only one rank knows it.",
    )


def _is_in_loop_over_mapping(divergence: Divergence) -> bool:
    around = (
        node for frame in user_frames(divergence.odd.stack)[-1:] for node in divergence.job.source.enclosing(frame)
    )
    iterated = (node.iter.func for node in around if isinstance(node, ast.For) and isinstance(node.iter, ast.Call))
    return any(isinstance(it, ast.Attribute) and it.attr in ("keys", "values", "items") for it in iterated)


def _transfer(divergence: Divergence) -> Explanation | None:
    ends: dict[str, Op] = {op.call.op: op for op in divergence.ops}
    if divergence.kind != "mismatch" or ends.keys() != set(TRANSFERS):
        return None
    return divergence.explain(
        f"rank {ends['send'].rank} sends {describe.tensors(ends['send'].call)}, "
        f"but rank {ends['recv'].rank} receives into {describe.tensors(ends['recv'].call)}.",
        "recv fills the buffer that it is given, and learns nothing of the sender's shape or dtype.",
        "make the buffer match what is sent; if the shape varies, send it first.",
    )


def _splits(calls: _Calls, slot: Slot) -> Explanation | None:
    members = next(iter(slot.values())).group.members
    sent = {(rank, peer): n for rank, op in slot.items() for peer, n in zip(members, op.call.sizes, strict=False)}
    expected = {(peer, rank): n for rank, op in slot.items() for peer, n in zip(members, op.call.expects, strict=False)}
    wrong = [pair for pair, n in sent.items() if expected.get(pair, n) != n]
    if not wrong:
        return None
    sender, receiver = pair = wrong[0]
    return calls.divergence.explain(
        f"in all_to_all, rank {sender} sends rank {receiver} {sent[pair]} elements, "
        f"but rank {receiver} expects {expected[pair]}.",
        "Each rank's output splits must be what the others' input splits send to it.",
        "exchange the split sizes with an all_to_all first, and size the output from them.",
        culprits=_accounting_for(wrong),
        order=calls.order,
    )


def _accounting_for(pairs: list[tuple[int, int]]) -> list[int]:
    """Return few ranks that between them are in all these pairs: those in the most, then the same for the rest."""
    blamed: set[int] = set()
    while involved := Counter(rank for pair in pairs if blamed.isdisjoint(pair) for rank in set(pair)):
        blamed |= {rank for rank, times in involved.items() if times == max(involved.values())}
    return sorted(blamed)
