"""An FSDP unit was skipped, or had its parameters read while it was sharded."""

from dataclasses import replace

from msgspec import structs

from distdebug.diagnose import branches
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.fsdp import Skip, parting
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stacks import forwards
from distdebug.recording.events import Frame
from distdebug.text.words import unit_name, who

_SAME_UNITS = "A unit's parameters are gathered from all ranks, so all must run the same units in the same order."
_RUN_EVERY_UNIT = (
    "run every unit on every rank, on a dummy input multiplied by 0 where there is no data, "
    "or shard only the module around the branch."
)


@rule(
    "skipped-layer",
    "desync",
    Stage.DIVERGENCE,
    "Some ranks skipped an FSDP unit, or the ranks are at different units.",
    order=40,
    panel="fsdp",
)
def skipped_layer(divergence: Divergence) -> Explanation | None:
    odd, rest = divergence.odd, divergence.rest
    if not divergence.peers or odd.forward_count != rest.forward_count or not (odd.call.unit or rest.call.unit):
        return None
    found = parting([divergence.job.ranks[rank] for rank in divergence.ranks], stopped=False)
    if found and found.skip:
        return _explain_skip(divergence, found.skip)
    ours, theirs = odd.call.unit, rest.call.unit
    if not (ours and theirs) or ours == theirs:
        return None
    branches_taken, guards = branches.guards(divergence)
    return divergence.explain(
        f"{who(odd.ranks, 'is', 'are')} at FSDP unit {unit_name(ours)} "
        f"while {who(rest.ranks, 'is', 'are')} at {unit_name(theirs)}.",
        _SAME_UNITS + branches_taken,
        _RUN_EVERY_UNIT,
        guards,
    )


def _explain_skip(divergence: Divergence, skip: Skip) -> Explanation:
    runner = next((side for side in divergence.sides if side.call.unit == skip.unit.path), None)
    guard = _guard(divergence, runner) if runner and skip.is_one_sided else None
    taken, guards = (branches.depends_on(guard), [(skip.ranks, guard)]) if guard else branches.guards(divergence)
    breaks_tie = skip.is_one_sided and len(skip.ranks) == len(skip.runners)
    return divergence.explain(
        f"{skip}.", _SAME_UNITS + taken, _RUN_EVERY_UNIT, guards, culprits=skip.ranks if breaks_tie else None
    )


def _guard(divergence: Divergence, runner: Side) -> Frame | None:
    """Return the `if` that decides on the call of the runner's unit, within the forward that calls it."""
    stack, calls = runner.stack, forwards(runner.stack)
    depth = max((index for index, frame in enumerate(stack) if frame.user and frame in calls), default=None)
    if runner.op is None or depth is None:
        return None
    # The skipper may be on the runner's line by now, so the runner is compared with a rank outside that forward.
    outside = replace(runner, op=structs.replace(runner.op, stack=stack[:depth]))
    return branches.guard(divergence.job.source, runner, outside)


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
