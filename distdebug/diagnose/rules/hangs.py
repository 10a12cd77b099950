"""The three kinds of hang that can be proved, for when no other rule knows why the ranks went different ways."""

from distdebug.diagnose import branches, describe
from distdebug.diagnose.divergence import FALLBACK, Divergence, Side
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.events import Issuer
from distdebug.recording.ops import Op
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import who

_FIRST_BATCH = (
    "If a batch of sends and recvs is the first op of an NCCL group, every rank of the group has to take part."
)


@rule("different-op", "desync", Stage.DIVERGENCE, "Ops that pair up are not the same op.", order=FALLBACK)
def different_op(divergence: Divergence) -> Explanation | None:
    if divergence.kind != "mismatch":
        return None
    odd, rest = divergence.odd, divergence.rest
    return divergence.explain(
        f"{who(odd.ranks)} {_called(odd)} where {who(rest.ranks)} {_called(rest)}."
        if odd.call.op != rest.call.op
        else f"{who(odd.ranks)} and {who(rest.ranks)} are in two different calls of {odd.call.op}.",
        f"Collectives pair up by their order in {describe.group_name(divergence.ops[0].group)}, not by name or line.",
        "make every rank issue the same collectives in the same order.",
    )


def _called(side: Side) -> str:
    return f"called {side.call.op}" if side.op else "finished"


@rule("rank-finished", "desync", Stage.DIVERGENCE, "Ranks wait for one that has nothing more to run.", order=FALLBACK)
def rank_finished(divergence: Divergence) -> Explanation | None:
    if divergence.kind != "abandoned":
        return None
    (op,), gone = divergence.ops, next(side.ranks for side in divergence.sides if side.op is None)
    waiting = set(divergence.ranks) - set(gone)
    them = "it" if len(gone) == 1 else "them"
    return divergence.explain(
        f"{who(gone)} finished, but {who(waiting, 'waits', 'wait')} for {them} in {op.call.op}.",
        _FIRST_BATCH * (op.call.op == "connect"),
        {
            "connect": "call dist.barrier() on the group before its first batch.",
            **dict.fromkeys(TRANSFERS, f"give every send one recv{', with the same tag' * (op.call.device == 'cpu')}."),
        }.get(op.call.op, f"look for a return or a branch that lets {who(gone)} pass by {describe.place(op.stack)}."),
    )


@rule("ranks-left-out", "desync", Stage.DIVERGENCE, "A cell for some ranks needs the others.", order=10)
def ranks_left_out(divergence: Divergence) -> Explanation | None:
    for idle, active in divergence.pairs:
        if idle.first.number not in divergence.job.recording.run.ranks and active.op:
            return divergence.explain(
                f"{who(active.ranks, 'needs', 'need')} {who(idle.ranks)}, which did not run this cell.",
                f"{active.call.op} completes only when the other ranks of its group call it too.",
                "run the cell on all ranks, with a plain `%%ranks`.",
                culprits=active.ranks,
            )
    return None


@rule(
    "wait-cycle",
    "deadlock",
    Stage.DIVERGENCE,
    "Ranks wait for each other across groups, or in send and recv.",
    order=FALLBACK,
)
def wait_cycle(divergence: Divergence) -> Explanation | None:
    if divergence.kind != "cycle":
        return None
    ops = [divergence.job.hung[rank] for rank in divergence.ranks]
    why, hint = _advice(ops)
    # Between the ends of a transfer, the branches only give the ranks their roles.
    branches_taken, guards = ("", []) if any(op.call.op in TRANSFERS for op in ops) else branches.guards(divergence)
    return divergence.explain(f"{who(divergence.ranks)} wait for each other.", why + branches_taken, hint, guards)


def _is_batched(op: Op) -> bool:
    return any(frame.function == "batch_isend_irecv" and not frame.user for frame in op.stack)


def _advice(ops: list[Op]) -> tuple[str, str]:
    kinds = {op.call.op for op in ops}
    tags = sorted({op.call.tag for op in ops})
    if "connect" in kinds:
        return _FIRST_BATCH, "call dist.barrier() on the group before its first batch."
    if all(op.call.issuer is Issuer.PIPELINE for op in ops):
        return (
            "Each pipeline stage works out its sends and recvs from its own schedule, and theirs do not fit together.",
            "give every stage the same kind of schedule, the same number of microbatches, and a `loss_fn`.",
        )
    if kinds <= {"send", "recv"} and len({op.call.communicator for op in ops}) > 1:
        return (
            "In NCCL, a send or recv in a batch never meets one outside a batch: they use different communicators.",
            "use dist.batch_isend_irecv at both ends, or pass `device_id` to init_process_group.",
        )
    if kinds <= {"send", "recv"} and all(map(_is_batched, ops)):
        return (
            "A batch ends only when each of its sends and recvs has met its other end.",
            "check the peers in each rank's batch: for every send to a rank, that rank needs a recv from the sender.",
        )
    if kinds <= {"send", "recv"} and all(op.call.device != "cpu" and "nccl" in op.group.backend for op in ops):
        return (
            "NCCL runs a rank's sends and recvs one after another, also isend and irecv, and each waits for its peer.",
            "issue them together with dist.batch_isend_irecv, or have one rank send first while its peer receives.",
        )
    if kinds == {"send", "recv"} and len(tags) > 1:
        return (
            f"A send pairs only with a recv of the same tag, and these use tags {', '.join(map(str, tags))}.",
            "use one tag at both ends, and receive in the order of sending.",
        )
    if kinds in ({"send"}, {"recv"}):
        first, then = ("send", "recv") if kinds == {"send"} else ("recv", "send")
        return (
            f"{first} returns only when its peer calls {then}, and every rank is in {first}.",
            f"start with dist.i{first} and wait for it after the {then}, or use dist.batch_isend_irecv.",
        )
    if kinds & {"send", "recv"}:
        return (
            "One rank is in a transfer whose other end is in a different call.",
            "check that both ranks loop as often, so that every send has its recv before the next collective.",
        )
    names = dict.fromkeys(describe.group_name(op.group) for op in ops)
    return (
        f"They are in collectives of different groups: {' and '.join(names)}.",
        "use the groups in the same order on every rank, and pass the same `group` to calls that should pair.",
    )
