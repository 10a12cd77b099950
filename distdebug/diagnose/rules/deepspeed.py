"""Under DeepSpeed's ZeRO-3, the ranks called different modules.

Prefetching lets the ops of different modules pair up for a while, so the place where the ranks hang says little.
"""

import ast
from dataclasses import dataclass, replace

from distdebug.diagnose import branches, describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, Location
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import group_ranks, minority, ordinal, who

_WHY = "ZeRO-3 gathers a module's parameters from all ranks, so all must call the same modules in the same order."
_HINT = "call the module on every rank, and multiply its output by 0 where it is not wanted."


@dataclass(frozen=True)
class _Skip:
    culprits: list[int]
    summary: str
    why: str
    lines: list[ev.Frame]


@rule(
    "skipped-module",
    "desync",
    Stage.DIVERGENCE,
    "The ranks called different modules under DeepSpeed's ZeRO-3.",
    order=41,
)
def skipped_module(divergence: Divergence) -> Explanation | None:
    if not (skip := _find_skip(divergence.job)):
        return None
    found = divergence.explain(skip.summary, skip.why, _HINT, culprits=skip.culprits)
    return replace(
        found, locations=[*(Location(skip.culprits, at.file, at.line) for at in skip.lines), *found.locations]
    )


@rule(
    "skipped-module",
    "crash",
    Stage.EXCEPTION,
    "DeepSpeed's ZeRO-3 raised after the ranks had called different modules.",
)
def skipped_module_raised(failure: Failure) -> Explanation | None:
    in_zero = any("deepspeed/runtime/zero/" in frame.file for frame in failure.error.stack[-1:])
    if not in_zero or not (skip := _find_skip(failure.job)):
        return None
    return replace(failure.explain(skip.summary, skip.why, _HINT, causes=skip.lines), ranks=skip.culprits)


def _find_skip(job: Analysis) -> _Skip | None:
    orders = {rank.number: order for rank in job.ranks if (order := rank.run.last(ev.ModuleOrder))}
    paths = {rank: _by_forward(order) for rank, order in orders.items()}
    for nth in sorted(set.intersection(*map(set, paths.values()))) if paths else ():
        for index in range(max(len(each[nth]) for each in paths.values())):
            # A rank whose list ends here has finished the forward, or else has yet to go on.
            at = {rank: each[nth][index : index + 1] for rank, each in paths.items()}
            at = {rank: path for rank, path in at.items() if path or _has_left(job, rank, nth < max(paths[rank]))}
            if len(sides := group_ranks(at)) > 1:
                usual = [forward for each in paths.values() for forward in each.values()]
                return _explain(job, orders, sides, nth, usual)
    return None


def _by_forward(order: ev.ModuleOrder) -> dict[int, tuple[str, ...]]:
    numbered = enumerate(order.forwards, order.latest - len(order.forwards) + 1)
    return {nth: tuple(path for path, _ in calls) for nth, calls in numbered}


def _has_left(job: Analysis, rank: int, began_another: bool) -> bool:
    steps = [step.kind for step in job.ranks[rank].run.steps if step.kind in ("forward", "backward")]
    return began_another or steps[-1:] == ["backward"] or job.ranks[rank].finished


def _explain(
    job: Analysis,
    orders: dict[int, ev.ModuleOrder],
    sides: list[tuple[list[int], tuple[str, ...]]],
    nth: int,
    seen: list[tuple[str, ...]],
) -> _Skip:
    def precedes(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
        return bool(one) and (not other or any(other[0] in it[it.index(one[0]) :] for it in seen if one[0] in it))

    first, second = sides[:2]
    (runners, (path,)), (others, theirs) = (second, first) if precedes(second[1], first[1]) else (first, second)
    skipped = precedes((path,), theirs) and not precedes(theirs, (path,))
    site = next(site for calls in orders[runners[0]].forwards for name, site in calls if name == path)
    stack = job.ranks[runners[0]].sites[site]
    line, guard = describe.innermost(stack), _guard(job, stack)
    at = describe.at(stack)
    return _Skip(
        others if skipped and len(others) == len(runners) else minority(ranks for ranks, _ in sides),
        f"{who(others)} skipped `{path}` in the {ordinal(nth)} forward, while {who(runners)} called it{at}."
        if skipped
        else f"in the {ordinal(nth)} forward, {who(runners)} called `{path}`{at} "
        f"where {who(others)} called `{theirs[0]}`.",
        _WHY + branches.depends_on(guard),
        [frame for frame in dict.fromkeys((line, guard)) if frame],
    )


def _guard(job: Analysis, stack: ev.Stack) -> ev.Frame | None:
    """Return the `if` that decides on the call of a module, within the function that calls it."""
    caller = ev.user_frames(stack)[-1:]
    for frame in caller:
        for node in job.source.statement(frame).nodes:
            if isinstance(node, ast.IfExp):
                return ev.Frame(frame.file, node.lineno, frame.function, ast.unparse(node), user=True)
    return next((line for line, _ in branches.conditions(job.source, caller)), None)
