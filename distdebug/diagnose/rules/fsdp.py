"""An FSDP unit was skipped, was in the wrong state, or had its parameters read while it was sharded."""

from difflib import SequenceMatcher
from itertools import takewhile, zip_longest

from distdebug.diagnose import branches, describe
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.fsdp import StateChange
from distdebug.text.words import columns, paragraphs, unit_name, who

_SHOWN_TRANSITIONS = 6


@rule("skipped-layer", "desync", Stage.DIVERGENCE, "The ranks are at different FSDP units.", order=40, panel="fsdp")
def skipped_layer(divergence: Divergence) -> Explanation | None:
    odd, rest = divergence.odd, divergence.rest
    ours, theirs = odd.call.unit, rest.call.unit
    if not (divergence.peers and ours and theirs) or ours == theirs or len(odd.forwards) != len(rest.forwards):
        return None
    branches_taken, guards = branches.guards(divergence)
    return divergence.explain(
        f"{who(odd.ranks, 'is', 'are')} at FSDP unit {unit_name(ours)} "
        f"while {who(rest.ranks, 'is', 'are')} at {unit_name(theirs)}.",
        "A unit's parameters are gathered from all ranks, so all must run the same units in the same order."
        + branches_taken,
        "run every unit on every rank, on a dummy input multiplied by 0 where there is no data, "
        "or shard only the module around the branch.",
        guards,
    )


@rule(
    "sharded-parameter",
    "crash",
    Stage.EXCEPTION,
    "A parameter was used outside its FSDP unit's forward, where it is only a shard.",
    order=30,
    panel="fsdp",
)
def sharded_parameter(failure: Failure) -> Explanation | None:
    use = failure.error.sharded_use
    if use is None:
        return None
    unit = unit_name(use.unit)
    return failure.explain(
        f"{who(failure.ranks)} used `{use.name}` outside the forward of its FSDP unit, {unit}.",
        f"FSDP gathers a unit's parameters only while that unit is being called. At other times `{use.name}` is "
        f"this rank's shard: {list(use.local_shape)} of {list(use.full_shape)}.",
        f"call {unit} as a module instead of reaching into it, or shard it together with the code that reads it. "
        "To read it outside a step, use .full_tensor() (FSDP2) or summon_full_params (FSDP1) on every rank.",
    )


@rule(
    "fsdp-state",
    "crash",
    Stage.EXCEPTION,
    "One of FSDP's state assertions failed, also behind a `SystemError`. Shows the unit's last transitions beside "
    "those of a healthy unit.",
    order=30,
    panel="fsdp",
)
def wrong_state(failure: Failure) -> Explanation | None:
    error, history, refused = failure.error, failure.first.fsdp, failure.first.run.last(ev.StateRefused)
    if refused is None or not (error.type == "SystemError" or "state" in error.message):
        return None
    unit = history.units[refused.unit]
    by_unit: dict[int, list[StateChange]] = {}
    for change in history.changes:
        by_unit.setdefault(change.unit.id, []).append(change)
    own = by_unit.pop(unit.id, [])[-_SHOWN_TRANSITIONS:]
    # The nearest unit in the tree that did get to such a state in its latest step.
    healthy = [each for each in by_unit.values() if any(change.after in refused.expected for change in each[-2:])]
    sibling = max(healthy, key=lambda each: SequenceMatcher(None, each[0].unit.path, unit.path).ratio(), default=[])
    header = [unit_name(unit.path), f"{unit_name(sibling[0].unit.path)}, which is healthy" if sibling else ""]
    rows = [[_arrow(a), _arrow(b)] for a, b in zip_longest(own, sibling[-_SHOWN_TRANSITIONS:])]
    why, hint = _cause(unit, own, refused)
    return failure.explain(
        f"on {who(failure.ranks)}, FSDP unit {unit_name(unit.path)} is in {refused.actual}, "
        f"where {unit.library} expects {' or '.join(refused.expected)}.",
        "",
        hint,
        traceback=paragraphs(
            f"Its last transitions:\n{columns([header, *rows])}",
            f"The transition {refused.actual} → {refused.expected[0]} never came. {why}",
            "The SystemError hides this assertion, which failed inside autograd." * (error.type == "SystemError"),
            describe.brief_exception(error),
        ),
    )


def _was_recomputed(change: StateChange) -> bool:
    return any(action.what == "recompute" and action.unit == change.unit.id for action in change.actions)


def _arrow(change: StateChange | None) -> str:
    return f"{change.before} → {change.after}{' (then recomputed)' * _was_recomputed(change)}" if change else ""


def _cause(unit: ev.Unit, changes: list[StateChange], refused: ev.StateRefused) -> tuple[str, str]:
    if "BACKWARD_POST" not in refused.expected:
        return (
            "Something ran on this unit in the middle of its step, or an exception cut an earlier step short.",
            "finish each forward and backward before you call the model, summon its parameters or clip its "
            "gradients; and after an exception inside a step, build the model again.",
        )
    step = list(takewhile(lambda change: change.before != "BACKWARD_POST", reversed(changes)))
    facts = ["was recomputed by activation checkpointing"] * any(map(_was_recomputed, step))
    facts += ["was called more than once in this step"] * (sum(change.after == "FORWARD" for change in step) > 1)
    why = "It is made by a hook on the gradients of the unit's parameters, and that hook did not run."
    why += f" The unit {' and '.join(facts)}, which can leave the hook behind." if facts else ""
    flatten = "keep flatten_parameters=True, put checkpoint_wrapper inside the unit, " * (unit.library == "fairscale")
    return why, f"{flatten}call each unit once in a step, and make sure that its parameters reach the loss."
