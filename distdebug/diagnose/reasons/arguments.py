"""The ranks are in the same kind of op, and gave it different arguments."""

from distdebug.diagnose import describe
from distdebug.diagnose.partings import lines
from distdebug.diagnose.split import Reason, Split
from distdebug.recording.ops import Op
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import who


def differ(split: Split) -> Reason | None:
    odd, rest = split.odd.op, split.rest.op
    if odd is None or rest is None or odd.slot is not rest.slot or odd is rest:
        return None
    if odd.call.op in TRANSFERS:
        return _transfer(*((odd, rest) if odd.call.op == "send" else (rest, odd)))
    # From different lines, the arguments differ because the calls are different ones.
    return compare(split) if lines(odd) == lines(rest) else None


def compare(split: Split) -> Reason | None:
    if split.odd.op is None or split.rest.op is None or split.odd.op.call.op != split.rest.op.call.op:
        return None
    odd, rest = split.odd.op.call, split.rest.op.call
    libraries = [
        {f.function for f in side.stack if not f.user and "c10d" not in f.file} for side in (split.odd, split.rest)
    ]
    if odd.purpose != rest.purpose or libraries[0] != libraries[1]:
        return None  # two different calls, which happen to be the same op

    def gave(ours: object, theirs: object) -> str:
        return f"{who(split.odd.ranks)} gave {odd.op} {ours}, and {who(split.rest.ranks)} {theirs}."

    if odd.unit and (odd.sizes, odd.dtype) != (rest.sizes, rest.dtype):
        return Reason(
            "different-models",
            f"{odd.unit} is not the same on {who(split.odd.ranks)} as on {who(split.rest.ranks)}.",
            "FSDP shards each unit across the ranks, so its parameters need one size and dtype on all.",
            "build the model from values that every rank shares, such as a vocabulary size sent from rank 0.",
        )
    if odd.root != rest.root:
        return Reason(
            "different-root",
            gave(f"rank {odd.root} as its root", f"rank {rest.root}"),
            "All ranks must name the same root.",
            "pass one `src` or `dst` everywhere. It is a global rank, in a subgroup too.",
        )
    if odd.dtype != rest.dtype:
        return Reason(
            "different-dtype",
            gave(odd.dtype, rest.dtype),
            "Each rank would read the others' bytes as its own dtype.",
            "give the tensor an explicit dtype. `torch.tensor(0)` is int64, and `torch.tensor(0.5)` float32.",
        )
    if odd.reduce != rest.reduce:
        return Reason(
            "different-reduce-op",
            gave(f"ReduceOp.{odd.reduce}", f"ReduceOp.{rest.reduce}"),
            "The result would be a mixture of the two, with no error.",
            "pass the same `op` on every rank.",
        )
    if odd.op == "all_to_all":
        return _splits(split.odd.op.slot)
    if odd.sizes == rest.sizes:
        return None
    if odd.shapes == rest.shapes:
        return Reason(
            "different-shape",
            gave(f"buffers of {list(odd.sizes)} elements", f"{list(rest.sizes)}"),
            "The list of parts must be the same on every rank.",
            "make one buffer for each rank of the group, each the size of that rank's tensor.",
        )
    return Reason(
        "different-shape",
        gave(describe.tensors(odd), describe.tensors(rest)),
        f"{odd.op} needs the same number of elements from every rank.",
        "pad to a size that all ranks agree on (all_reduce it with ReduceOp.MAX first), or use all_gather_object."
        if "gather" in odd.op
        else "give the tensor the same shape on every rank; send the shape first if only one rank knows it.",
    )


def _transfer(send: Op, recv: Op) -> Reason:
    return Reason(
        "different-dtype" if send.call.dtype != recv.call.dtype else "different-shape",
        f"rank {send.rank} sends {describe.tensors(send.call)}, "
        f"but rank {recv.rank} receives into {describe.tensors(recv.call)}.",
        "recv fills the buffer that it is given, and learns nothing of the sender's shape or dtype.",
        "make the buffer match what is sent; if the shape varies, send it first.",
    )


def _splits(slot: dict[int, Op]) -> Reason | None:
    for sender in slot.values():
        members = sender.group.members
        for peer, sent in zip(members, sender.call.sizes, strict=False):
            expects = slot[peer].call.expects[members.index(sender.rank) :] if peer in slot else ()
            if expects and expects[0] != sent:
                return Reason(
                    "different-shape",
                    f"in all_to_all, rank {sender.rank} sends rank {peer} {sent} elements, "
                    f"but rank {peer} expects {expects[0]}.",
                    "Each rank's output splits must be what the others' input splits send to it.",
                    "exchange the split sizes with an all_to_all first, and size the output from them.",
                    culprits=_odd_splits(slot),
                )
    return None


def _odd_splits(slot: dict[int, Op]) -> list[int]:
    """The ranks that take part in the most disagreements."""
    members = next(iter(slot.values())).group.members
    sent = {(r, peer): n for r, op in slot.items() for peer, n in zip(members, op.call.sizes, strict=False)}
    wanted = {(peer, r): n for r, op in slot.items() for peer, n in zip(members, op.call.expects, strict=False)}
    blamed = [rank for pair, n in sent.items() if wanted.get(pair, n) != n for rank in set(pair)]
    most = max(map(blamed.count, blamed))
    return sorted({rank for rank in blamed if blamed.count(rank) == most})
