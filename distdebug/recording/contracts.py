"""What the ranks in one collective, or the two ends of a send, must agree on.

A rank checks these terms before it issues an op, and the diagnosis compares the same terms afterwards.
"""

from distdebug.recording.events import Call, Group

CREATIONS = ("init_process_group", "new_group")
TRANSFERS = ("send", "recv")


def channel(call: Call, rank: int) -> str:
    """The name of the queue in which ops pair up by sequence number."""
    if call.op in CREATIONS:
        return f"{call.group} creation"
    if call.op == "send":
        return transfer_channel(call, rank, call.peer)
    if call.op == "recv":
        return transfer_channel(call, call.peer, rank)
    return call.group


def transfer_channel(call: Call, source: int | None, destination: int | None) -> str:
    return f"{call.group} {source}>{destination} tag {call.tag}"


def terms(call: Call, rank: int, group: Group) -> dict[str, object]:
    """Two ops conflict when they give different values to a term that both have."""
    if call.op in CREATIONS:
        return {}
    if call.op in TRANSFERS:
        return {"signature": (call.dtype, call.sizes)}
    if call.op == "all_to_all":
        return {
            "signature": (call.op, call.dtype),
            **{f"{rank}>{peer}": n for peer, n in zip(group.members, call.sizes, strict=False)},
            **{f"{peer}>{rank}": n for peer, n in zip(group.members, call.expects, strict=False)},
        }
    signature = (call.op, call.dtype, call.sizes, call.root, call.reduce)
    # Layers of one size gather alike, so only the unit shows that a rank skipped one.
    return {"signature": signature, "unit": call.unit} if call.unit else {"signature": signature}
