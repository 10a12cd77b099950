"""One of FSDP's assertions about a unit's state failed. Each cause gets its own explanation."""

import re
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from typing import NamedTuple

from distdebug.diagnose import describe
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stacks import forwards
from distdebug.recording import events as ev
from distdebug.recording.fsdp import StateChange
from distdebug.text.words import columns, paragraphs, unit_name, who

_SHOWN_TRANSITIONS = 6
_SUMMONED = "SUMMON_FULL_PARAMS"
_ABOUT_STATE = re.compile(r"state|manually unshard", re.IGNORECASE)
_NOT_THE_ROOT = re.compile(r"already been lazily initialized for (\S+)|`_is_root` should not have been set")
_FREED = "storage of size 0"
_KEEP_THE_HOOK = (
    "return every tensor that the loss depends on from forward, in a tuple, list or dict, and not through an attribute "
    "or an object of your own. Leave a unit's output as it is: write `x = x + y`, not `x += y`. Use the parameters "
    "only inside their unit's forward."
)


class _Cause(NamedTuple):
    why: str
    hint: str
    lines: tuple[ev.Frame, ...] = ()


@rule(
    "fsdp-state",
    "crash",
    Stage.EXCEPTION,
    "One of FSDP's state assertions failed, also behind a `SystemError`. Says what left the unit in that state, and "
    "shows its last transitions.",
    order=30,
    panel="fsdp",
)
def wrong_state(failure: Failure) -> Explanation | None:
    checks = (_refused, _inner_unit_first, _forward_while_summoned, _reused_graph, _not_gathered_for_backward)
    return next(filter(None, (check(failure) for check in checks)), None)


def _refused(failure: Failure) -> Explanation | None:
    error, history, refused = failure.error, failure.first.fsdp, failure.first.run.last(ev.StateRefused)
    if refused is None or not (error.type == "SystemError" or _ABOUT_STATE.search(error.message)):
        return None
    unit = history.units[refused.unit]
    by_unit: dict[int, list[StateChange]] = {}
    for change in history.changes:
        if change.t <= refused.t:  # later ones are FSDP's cleaning up
            by_unit.setdefault(change.unit.id, []).append(change)
    own = by_unit.pop(unit.id, [])[-_SHOWN_TRANSITIONS:]
    if own and own[-1].before == refused.actual == _SUMMONED:  # the error has left the `with` block since
        own.pop()
    cause = _summoned(refused) or _called_within_step(failure) or _cut_short(failure, refused)
    # The nearest unit in the tree that did get to such a state in its latest step.
    healthy = [each for each in by_unit.values() if any(change.after in refused.expected for change in each[-2:])]
    likeness = {SequenceMatcher(None, each[0].unit.path, unit.path).ratio(): each for each in reversed(healthy)}
    sibling = likeness[max(likeness)] if likeness and not cause else []
    header = [unit_name(unit.path), f"{unit_name(sibling[0].unit.path)}, which is healthy" if sibling else ""]
    rows = [[_arrow(a), _arrow(b)] for a, b in zip_longest(own, sibling[-_SHOWN_TRANSITIONS:])]
    cause = cause or _missing_transition(failure, unit, own, refused)
    name = "FSDP unit " * (unit.path != ev.ROOT_UNIT) + unit_name(unit.path)
    return failure.explain(
        f"on {who(failure.ranks)}, {name} is in {refused.actual}, "
        f"where {unit.library} expects {' or '.join(refused.expected)}.",
        "",
        cause.hint,
        traceback=paragraphs(
            f"Its last transitions:\n{columns([header, *rows])}" if rows else "",
            cause.why,
            "The SystemError hides this assertion, which failed inside autograd." * (error.type == "SystemError"),
            describe.brief_exception(error),
        ),
        causes=cause.lines,
    )


def _was_recomputed(change: StateChange) -> bool:
    return any(action.what == "recompute" and action.unit == change.unit.id for action in change.actions)


def _arrow(change: StateChange | None) -> str:
    return f"{change.before} → {change.after}{' (then recomputed)' * _was_recomputed(change)}" if change else ""


def _summoned(refused: ev.StateRefused) -> _Cause | None:
    if refused.actual != _SUMMONED:
        return None
    return _Cause(
        "This call was made inside `summon_full_params`, where the parameters may only be read or written.",
        "move the call out of the `with` block. The block covers the inner units too, so it needs no second one.",
    )


def _called_within_step(failure: Failure) -> _Cause | None:
    """The user's code called FSDP from a forward, or from a hook."""
    stack = failure.error.stack
    last = max((index for index, frame in enumerate(stack) if frame.user), default=0)
    callers, called = stack[: last + 1], stack[last + 1 :]
    phase = "backward" if _in_autograd(callers) else "forward" if forwards(callers) else ""
    if not phase or _in_autograd(called) or forwards(called):
        return None
    return _Cause(
        f"`{stack[last].code}` at {stack[last].place} runs in the middle of the model's {phase}, and FSDP allows it "
        "only between steps.",
        f"make that call before the forward, or after backward() has returned, and not from inside the {phase} "
        "or one of its hooks.",
    )


def _in_autograd(stack: ev.Stack) -> bool:
    return any(frame.file.endswith(("torch/autograd/__init__.py", "torch/autograd/graph.py")) for frame in stack)


def _cut_short(failure: Failure, refused: ev.StateRefused) -> _Cause | None:
    raised = [it for it in failure.first.run.events(ev.Raised) if it.where in ("forward", "backward")]
    earlier = next((it for it in reversed(raised) if it.t < refused.t), None)
    hint = "FSDP cannot go on with a step that was cut short: build the model and its optimizer again"
    if earlier and refused.actual != "IDLE":
        line = describe.innermost(earlier.error.stack)
        return _Cause(
            f"An earlier {earlier.where} never finished, and the program went on. It had raised"
            f"{describe.at(earlier.error.stack)}:\n  {describe.headline(earlier.error)}",
            f"fix that exception, or let it end the job. {hint}.",
            (line,) if line else (),
        )
    changes = failure.first.fsdp.changes
    latest = max((index for index, change in enumerate(changes) if change.unit.id == refused.unit), default=None)
    if latest is not None and latest < failure.first.run.first_change and refused.actual != "IDLE":
        return _Cause("An earlier run ended in the middle of a step, and left the unit in this state.", f"{hint}.")
    return None


def _missing_transition(
    failure: Failure, unit: ev.Unit, changes: list[StateChange], refused: ev.StateRefused
) -> _Cause:
    never = f"The transition {refused.actual} → {refused.expected[0]} never came."
    if "SHARDED" in refused.actual:  # FSDP2 keeps this state for each parameter
        return _Cause(
            "A parameter of the unit was gathered or freed by something other than the unit itself.",
            "keep modules that share a parameter in one unit, as in fully_shard([embedding, head]), and follow each "
            "unshard() of your own with reshard().",
        )
    if refused.actual == "IDLE" and _in_autograd(failure.error.stack):
        return _Cause(
            f"{never} It is made by a hook on the tensors that the unit's forward returns, but gradients reached its "
            "parameters by another way.",
            _KEEP_THE_HOOK,
        )
    if "BACKWARD_POST" not in refused.expected:
        return _Cause(
            f"{never} The unit was still in the middle of a step when this call came.",
            "let each backward finish before the next one starts: add up the losses and call backward() once, and "
            "checkpoint with use_reentrant=False.",
        )
    why = f"{never} It is made by a hook on the gradients of the unit's parameters, and that hook did not run."
    if any(frame.function == "grad" and _in_autograd((frame,)) for frame in failure.error.stack):
        why += " torch.autograd.grad computes only the gradients that it is asked for."
        return _Cause(why, "call backward() instead, and read the input's `.grad`.")
    step = list(takewhile(lambda change: change.before != "BACKWARD_POST", reversed(changes)))
    facts = ["was recomputed by activation checkpointing"] * any(map(_was_recomputed, step))
    facts += ["was called more than once in this step"] * (sum(change.after == "FORWARD" for change in step) > 1)
    why += f" The unit {' and '.join(facts)}, which can leave the hook behind." if facts else ""
    flatten = "keep flatten_parameters=True, put checkpoint_wrapper inside the unit, " * (unit.library == "fairscale")
    return _Cause(why, f"{flatten}call each unit once in a step, and make sure that its parameters reach the loss.")


def _inner_unit_first(failure: Failure) -> Explanation | None:
    match = _NOT_THE_ROOT.search(failure.error.message)
    if match is None or not _is_from_fsdp(failure.error):
        return None
    calls = [step for step in failure.first.run.steps if step.kind == "forward" and step.wrapper == "FSDP"]
    earlier = next((step for step in reversed(calls) if step.name != calls[-1].name), None)
    line = earlier and describe.innermost(failure.first.sites[earlier.site])
    return failure.explain(
        f"{who(failure.ranks)} used {unit_name(match[1]) if match[1] else 'an inner FSDP unit'} before the model "
        "that contains it.",
        "The first FSDP unit to be used takes itself for the root, and a model can have only one."
        + (f" It was called by `{line.code}` at {line.place}." if line else ""),
        "run a forward of the whole model first, or call the inner unit from the model's own forward.",
        traceback=describe.brief_exception(failure.error),
        causes=[line] if line else [],
    )


def _forward_while_summoned(failure: Failure) -> Explanation | None:
    """FSDP does not refuse such a forward, but a later assertion fails."""
    changes = failure.first.fsdp.changes[failure.first.run.first_change :]
    change = next((it for it in changes if it.before == _SUMMONED and it.after.startswith("FORWARD")), None)
    if change is None or failure.error.type != "AssertionError" or not _is_from_fsdp(failure.error):
        return None
    return failure.explain(
        f"{who(failure.ranks)} called {unit_name(change.unit.path)} inside `summon_full_params`.",
        f"It went from {_SUMMONED} to {change.after}. A forward gathers and frees the parameters by itself, so it "
        "frees those that the `with` block still counts on.",
        "move the forward and the backward out of the `with` block.",
    )


def _reused_graph(failure: Failure) -> Explanation | None:
    error, rank = failure.error, failure.first
    steps = [step for step in rank.run.steps if step.kind == "backward" or step.wrapper == "FSDP"]
    sharded = [index for index, step in enumerate(steps) if step.kind == "forward"]
    # As many forwards as backwards are legal in any order.
    if not sharded or len(steps) - len(sharded) <= len(sharded) or len(steps) - sharded[-1] < 3:
        return None
    refused = error.type == "AssertionError" and _is_from_fsdp(error)
    if not (_in_autograd(error.stack) and (refused or _FREED in error.message)):
        return None
    first = describe.innermost(rank.sites[steps[-2].site])
    return failure.explain(
        f"{who(failure.ranks)} ran a second backward through one forward of an FSDP model.",
        "FSDP sets its backward hooks up in each forward, for one backward. After that the units are IDLE and their "
        "parameters are freed, also with retain_graph=True.",
        "add up the losses and call backward() once, or run the forward again for each backward.",
        causes=[first] if first else [],
    )


def _not_gathered_for_backward(failure: Failure) -> Explanation | None:
    """No assertion guards the start of a unit's backward, so autograd finds its parameters freed."""
    if _FREED not in failure.error.message or not _in_autograd(failure.error.stack):
        return None
    changes = failure.first.fsdp.changes[failure.first.run.first_change :]
    latest = {change.unit.id: change for change in changes}
    actions = (action for change in changes for action in change.actions if action.what in ("gather", "free"))
    sharded = {action.unit: action.what == "free" for action in actions}
    due = [it for it in latest.values() if (it.before, it.after) == ("FORWARD", "IDLE") and sharded.get(it.unit.id)]
    if not due:
        return None
    unit = unit_name(max(due, key=lambda change: change.t).unit.path)  # backward takes the units in reverse
    return failure.explain(
        f"on {who(failure.ranks)}, backward needed parameters that FSDP had freed.",
        "FSDP frees a unit's parameters after its forward. A hook on the tensors that the forward returns gathers them "
        f"again for backward. That hook has not run for {unit}, which is next in line and still IDLE.",
        _KEEP_THE_HOOK,
        traceback=describe.brief_exception(failure.error),
    )


def _is_from_fsdp(error: ev.Error) -> bool:
    library = takewhile(lambda frame: not frame.user, reversed(error.stack))
    return any("/fsdp/" in frame.file or frame.file.startswith("fairscale/") for frame in library)
