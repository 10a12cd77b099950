"""An FSDP unit was in the wrong state, or its parameters were used while it was sharded."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.recording import events as ev
from distdebug.recording.fsdp import StateChange
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, group_ranks, paragraphs, unit_name, who

_SHOWN_TRANSITIONS = 6


def explains(rank: Rank) -> bool:
    """Whether a rank's error is left to this rule."""
    error = rank.error
    if error is None:
        return False
    about_state = error.type == "SystemError" or "state" in error.message
    return bool(error.sharded_use or (rank.run.refused and about_state))


def find(job: Analysis) -> Iterator[Finding]:
    failed = {rank.number: (rank, rank.error) for rank in job.ranks if rank.error and explains(rank)}
    victims = job.victims(failed)
    for ranks, (rank, error) in group_ranks(failed, lambda pair: describe.innermost(pair[1].stack)):
        if error.sharded_use:
            yield _sharded_use(ranks, error, error.sharded_use, victims)
        elif rank.run.refused:
            yield _wrong_state(ranks, rank, error, rank.run.refused, victims)


def _sharded_use(ranks: list[int], error: ev.Error, use: ev.ShardedUse, victims: str) -> Finding:
    unit = unit_name(use.unit)
    return Finding(
        "crash",
        "sharded-parameter",
        "error",
        ranks,
        f"{who(ranks)} used `{use.name}` outside the forward of its FSDP unit, {unit}.",
        paragraphs(
            describe.exception(error),
            f"FSDP gathers a unit's parameters only while that unit is being called. At other times `{use.name}` is "
            f"this rank's shard: {list(use.local_shape)} of {list(use.full_shape)}.",
            victims,
        ),
        f"call {unit} as a module instead of reaching into it, or shard it together with the code that reads it. "
        "To read it outside a step, use .full_tensor() (FSDP2) or summon_full_params (FSDP1) on every rank.",
        locate([(ranks, error.stack)]),
    )


def _wrong_state(ranks: list[int], rank: Rank, error: ev.Error, refused: ev.StateRefused, victims: str) -> Finding:
    unit = rank.fsdp.units[refused.unit]
    histories: dict[int, list[StateChange]] = {}
    for moment in rank.fsdp.changes:
        histories.setdefault(moment.unit.id, []).append(moment)
    own = histories.pop(unit.id, [])[-_SHOWN_TRANSITIONS:]
    # The nearest unit in the tree that did get to such a state in its latest step.
    healthy = [each for each in histories.values() if any(m.after in refused.expected for m in each[-2:])]
    sibling = max(healthy, key=lambda each: SequenceMatcher(None, each[0].unit.path, unit.path).ratio(), default=[])
    header = [unit_name(unit.path), f"{unit_name(sibling[0].unit.path)}, which is healthy" if sibling else ""]
    rows = [[_arrow(a), _arrow(b)] for a, b in zip_longest(own, sibling[-_SHOWN_TRANSITIONS:])]
    hidden = (
        f"The {error.type} hides this assertion, which failed inside autograd." if error.type == "SystemError" else ""
    )
    why, hint = _cause(unit, own, refused)
    return Finding(
        "crash",
        "fsdp-state",
        "error",
        ranks,
        f"on {who(ranks)}, FSDP unit {unit_name(unit.path)} is in {refused.actual}, "
        f"where {unit.library} expects {' or '.join(refused.expected)}.",
        paragraphs(
            f"Its last transitions:\n{columns([header, *rows])}",
            f"The transition {refused.actual} → {refused.expected[0]} never came. {why}".strip(),
            hidden,
            f"{describe.traceback(error.stack)}\n  {describe.headline(error)}",
            victims,
        ),
        hint,
        locate([(ranks, error.stack)]),
    )


def _was_recomputed(moment: StateChange) -> bool:
    return any(action.what == "recompute" and action.unit == moment.unit.id for action in moment.actions)


def _arrow(moment: StateChange | None) -> str:
    return f"{moment.before} → {moment.after}{' (then recomputed)' * _was_recomputed(moment)}" if moment else ""


def _cause(unit: ev.Unit, history: list[StateChange], refused: ev.StateRefused) -> tuple[str, str]:
    if "BACKWARD_POST" not in refused.expected:
        return (
            "Something ran on this unit in the middle of its step, or an exception cut an earlier step short.",
            "finish each forward and backward before you call the model, summon its parameters or clip its "
            "gradients; and after an exception inside a step, build the model again.",
        )
    why = "It is made by a hook on the gradients of the unit's parameters, and that hook did not run."
    step = list(takewhile(lambda moment: moment.before != "BACKWARD_POST", reversed(history)))
    facts = []
    if any(map(_was_recomputed, step)):
        facts.append("was recomputed by activation checkpointing")
    if sum(moment.after == "FORWARD" for moment in step) > 1:
        facts.append("was called more than once in this step")
    seen = f" The unit {' and '.join(facts)}, which can leave the hook behind." if facts else ""
    flatten = (
        "keep flatten_parameters=True, put checkpoint_wrapper inside the unit, " if unit.library == "fairscale" else ""
    )
    return why + seen, f"{flatten}call each unit once in a step, and make sure that its parameters reach the loss."
