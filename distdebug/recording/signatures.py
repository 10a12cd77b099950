"""What the ranks in one collective, or the two ends of a send, must agree on.

A rank checks its op's signature before it issues the op, and the diagnosis compares the same signatures afterwards.
"""

import re

from distdebug.recording.events import Call, Group, Issuer

CREATIONS = ("init_process_group", "new_group", "split_group", "connect", "destroy_process_group")
"""The calls that set a group up or take it down. "connect" is the start of NCCL's communicator on first use."""

TRANSFERS = ("send", "recv")


def channel(call: Call, rank: int) -> str:
    """The name of the queue in which ops pair up by sequence number."""
    if call.op in CREATIONS:
        return f"{call.group} {call.op}"
    if call.op == "send":
        return transfer_channel(call, rank, call.peer)
    if call.op == "recv":
        return transfer_channel(call, call.peer, rank)
    return call.group


def transfer_channel(call: Call, source: int | None, destination: int | None) -> str:
    return f"{call.group} {source}>{destination} tag {call.tag}" + " unbatched" * call.communicator


def signature(call: Call, rank: int, group: Group) -> dict[str, object]:
    """Return an op's signature as named terms. Two ops conflict if they differ in a term that both have."""
    if call.op in CREATIONS or _only_connects(call):
        return {}
    if call.op == "all_to_all":
        return {
            "op": (call.op, call.dtype),
            **{f"{rank}>{peer}": n for peer, n in zip(group.members, call.sizes, strict=False)},
            **{f"{peer}>{rank}": n for peer, n in zip(group.members, call.expects, strict=False)},
        }
    sizes = bits(call)
    return {
        "op": sizes if call.op in TRANSFERS else (call.op, sizes, call.root, call.reduce),
        # Moving another dtype's data as raw bytes is deliberate.
        **({} if call.dtype == "uint8" and not call.reduce else {"dtype": call.dtype}),
        **({} if call.op in (*TRANSFERS, "barrier") else {"communicator": call.communicator}),
        # Layers of one size gather alike, so only the unit shows that a rank skipped one.
        **({"unit": call.unit} if call.unit else {}),
    }


def _only_connects(call: Call) -> bool:
    """Whether this may be a pipeline's greeting. torch 2.9 sends an int64 into a float32, which only gloo refuses."""
    is_own = call.issuer is Issuer.PIPELINE and call.microbatch is None
    return is_own and call.op in TRANSFERS and call.sizes == (1,) and call.device != "cpu"


def bits(call: Call) -> tuple[int, ...]:
    """Return an op's sizes in bits."""
    width = re.search(r"\d+", call.dtype)
    return tuple(size * (int(width[0]) if width else 8) for size in call.sizes)


def may_underfill(call: Call, group: Group) -> bool:
    """Whether this is the program's own send or recv on gloo, which lets a recv's buffer be larger than the send."""
    return call.op in TRANSFERS and call.is_direct and call.device == "cpu" and "gloo" in group.backend
