"""Why ranks went different ways. Each reason looks at a split, and answers only if the recording shows it."""

from collections.abc import Callable

from distdebug.diagnose import describe, waits
from distdebug.diagnose.findings import Family, Finding, Place, locate
from distdebug.diagnose.partings import fork, lines, partings
from distdebug.diagnose.reasons import arguments, batches, control, exceptions, training
from distdebug.diagnose.split import Reason, Side, Split
from distdebug.diagnose.units import first_difference
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import capital, count, ordinal, paragraphs, who

Explainer = Callable[[Split], Reason | None]

# The most specific first.
ALL: tuple[Explainer, ...] = (
    control.left_out_of_cell,
    training.state_dict,
    exceptions.swallowed,
    training.skipped_unit,
    arguments.differ,
    training.unused_parameters,
    batches.uneven,
    training.no_sync,
    training.generation,
    training.lone_forward,
    exceptions.probably_swallowed,
    training.skipped_backward,
    control.loop,
    control.branch,
    training.extra_steps,
)
# Ranks in a transfer, or in different groups, may play different roles. That their counts and lines differ is
# then no evidence.
ACROSS_ROLES: tuple[Explainer, ...] = (
    control.left_out_of_cell,
    training.state_dict,
    exceptions.swallowed,
    arguments.differ,
    batches.uneven,
)
_MOST_SIDES = 8


def explain(split: Split, family: Family, fallback: Reason, closing: str = "") -> Finding:
    ops = [side.op for side in split.sides if side.op]
    roles = len({op.channel for op in ops}) > 1 or any(op.call.op in TRANSFERS for op in ops)
    parted = _earlier_parting(split)
    # Where the ranks stopped usually says the most. If it says nothing, where they first parted may.
    attempts = [(explainer, split) for explainer in (ACROSS_ROLES if roles else ALL)]
    attempts += [(explainer, parted) for explainer in (training.lone_forward, control.branch) if parted]
    reason = next(filter(None, (explainer(where) for explainer, where in attempts)), fallback)
    rows = [_row(split, side) for side in split.sides[:_MOST_SIDES]]
    earlier, earlier_places = _describe_parting(parted) if parted else ("", [])
    in_fsdp = any(op.call.unit for op in ops)
    units = first_difference([split.job.ranks[rank] for side in split.sides for rank in side.ranks]) if in_fsdp else ""
    shown = [rank for side in split.sides for rank in side.ranks]
    return Finding(
        family,
        reason.rule,
        "error",
        reason.culprits or split.culprits,
        reason.summary,
        paragraphs(describe.table(rows), closing, reason.why, units, earlier, _lost(split), split.job.victims(shown)),
        reason.hint,
        locate([(side.ranks, side.stack) for side in split.sides], [*reason.telling, *earlier_places]),
    )


def _lost(split: Split) -> str:
    """Under another launcher, the error in the output is usually of a rank that only waited."""
    ranks = [n for side in split.sides for n in side.ranks if waits.lost_its_peer(split.job.ranks[n].error)]
    if not ranks:
        return ""
    return f"{capital(who(ranks))} then failed with a closed connection or a timeout, which is only a result of this."


def _row(split: Split, side: Side) -> list[str]:
    forwards = ""
    if len({len(each.forwards) for each in split.sides}) > 1 and side.forwards:
        name = side.forwards[-1].name
        number = sum(step.name == name for step in side.forwards)
        inside = side.purpose.startswith(("DDP", "FSDP"))
        forwards = f"{f'{ordinal(number)} forward' if inside else count(number, 'forward')} of `{name}`"
    if side.op is None:
        return describe.row(side.ranks, (), split.end_of(side), forwards)
    return describe.op_row(side.ranks, side.op, _caller(split, side), forwards)


def _caller(split: Split, side: Side) -> str:
    """Where sides are on one line of a helper, the lines that called it tell them apart."""
    other = split.rest if side is not split.rest else split.odd
    own = fork(side.stack, other.stack)[0]
    same_line = describe.innermost(side.stack) == describe.innermost(other.stack)
    if own or not same_line:
        return f"called from {own[0].place}" if own and same_line else ""
    # On one line of the user's, inside a framework.
    apart = [frame for frame, theirs in zip(side.stack, other.stack, strict=False) if frame != theirs]
    return f"in {' > '.join(frame.function for frame in apart[:3])}" if apart else ""


def _earlier_parting(split: Split) -> Split | None:
    here = [side.op.slot for side in split.sides if side.op]
    odd, rest = split.odd.first.number, split.rest.first.number
    for slot in partings(split.job):
        if any(slot is final for final in here):
            break
        if odd in slot and rest in slot and lines(slot[odd]) != lines(slot[rest]):
            return Split.of(split.job, dict(slot), lines)
    return None


def _describe_parting(parted: Split) -> tuple[str, list[Place]]:
    table = describe.table([_row(parted, side) for side in parted.sides[:_MOST_SIDES]])
    places = [(side.ranks, frame) for side in parted.sides if (frame := describe.innermost(side.stack))]
    return f"They first parted earlier, where calls from different lines were paired:\n{table}", places
