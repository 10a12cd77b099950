"""An optimizer does not train the model: it holds other parameters, never steps, or steps on cleared gradients."""

from collections.abc import Callable

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import listing, ordinal, who

_REPLACERS = {"fully_shard", "FullyShardedDataParallel", "parallelize_module", "to_empty", "deepcopy"}
_LONG_ACCUMULATION = 1024
_SCALER_SETTLES = 32
"""GradScaler halves its scale at each step that it skips, so by then it has stopped skipping."""
_FEWEST_IN_A_CELL = 16
"""The step may be in the next cell."""


@rule("stale-optimizer", "silent", Stage.OPTIMIZER, "The optimizer holds parameters that the model no longer uses.")
def stale_optimizer(job: Analysis) -> Explanation | None:
    stale = sorted(job.recording.checks.stale.items())
    events = {rank: event for rank, by_optimizer in stale for event in by_optimizer.values() if event.orphans}
    if not events:
        return None
    ranks = sorted(events)
    event, sites = events[ranks[0]], job.ranks[ranks[0]].sites
    stack = sites.get(event.made, ())
    made = innermost(stack)
    replacers = job.source.search(stack, lambda it: it.calls & _REPLACERS or it.passes("assign"))
    later = [line for line in replacers if made and line.file == made.file and line.line > made.line]
    orphans = listing([f"`{name}`" for name in event.orphans], 3)
    subject = f"`{event.model}`" if event.whole else orphans
    verb = "trains" if event.whole or len(event.orphans) == 1 else "train"
    where = "" if len(ranks) == len(job.ranks) else f"on {who(ranks)}, "
    return quoting(
        ranks,
        f"{where}{subject} never {verb}: the optimizer made{at(stack)} holds parameters that the model no longer uses.",
        f"From the {ordinal(event.step)} step on, {orphans} got gradients that no optimizer uses, and "
        f"{'none' if event.whole else 'some'} of the optimizer's parameters got {'any' if event.whole else 'none'}. "
        "fully_shard, FSDP and assigning a new layer all put new parameters in place of the old.",
        "create the optimizer last, after the model has been sharded, wrapped and changed.",
        [made, *later[:1], innermost(sites[event.site])],
    )


def _without_update(job: Analysis, is_fault: Callable[[ev.NoUpdate], bool]) -> dict[int, ev.NoUpdate]:
    """Return, for each rank, the latest word on its first optimizer that has the fault."""
    found: dict[int, ev.NoUpdate] = {}
    for rank in job.ranks:
        for event in filter(is_fault, {it.optimizer: it for it in rank.run.events(ev.NoUpdate)}.values()):
            found.setdefault(rank.number, event)
    return found


def _never_trains(job: Analysis, events: dict[int, ev.NoUpdate]) -> str:
    model = events[min(events)].model
    where = "" if len(events) == len(job.ranks) else f"on {who(events)}, "
    return where + (f"`{model}` does not learn" if model else "some parameters do not learn")


@rule("gradients-cleared", "silent", Stage.OPTIMIZER, "`zero_grad` is called between `backward` and `step`.")
def gradients_cleared(job: Analysis) -> Explanation | None:
    # A program may drop the gradients of a bad batch, or of the first few while a loss scale settles.
    fewest = 2 if job.over else _SCALER_SETTLES
    if not (events := _without_update(job, lambda it: it.empty_steps >= fewest)):
        return None
    event, sites = events[min(events)], job.ranks[min(events)].sites
    backward, step = innermost(sites[event.backward]), innermost(sites[event.site])
    lines = job.source.search(sites[event.site], lambda it: "zero_grad" in it.calls or it.assigns("grad"))
    between = [
        it for it in lines if backward and step and it.file == step.file and backward.line <= it.line <= step.line
    ]
    return quoting(
        sorted(events),
        f"{_never_trains(job, events)}: the gradients are cleared between the backward and the optimizer's step.",
        f"The backward computed gradients, but in every step so far they were all None or zero when the optimizer "
        f"made{at(sites[event.made])} came to use them.",
        "call zero_grad() before backward() or after step(), not between them.",
        [*(between or lines)[:2], backward, step],
    )


@rule("never-stepped", "silent", Stage.OPTIMIZER, "An optimizer's parameters get gradients, but it never steps.")
def never_stepped(job: Analysis) -> Explanation | None:
    finished = all(job.ranks[number].finished for number in job.recording.run.ranks)

    def is_fault(event: ev.NoUpdate) -> bool:
        if not finished:  # beside an optimizer that does step, this one's turn may be yet to come
            return event.backwards >= _LONG_ACCUMULATION and not job.recording.checks.optimizers
        fewest = _SCALER_SETTLES if event.scaled else _FEWEST_IN_A_CELL if job.recording.run.cell else 1
        return event.backwards >= fewest

    if not (events := _without_update(job, is_fault)):
        return None
    event, sites = events[min(events)], job.ranks[min(events)].sites
    hint = "call its step() after backward(). If that is under an `if`, check that the condition is ever true."
    return quoting(
        sorted(events),
        f"{_never_trains(job, events)}: the optimizer made{at(sites[event.made])} has never stepped.",
        f"Its parameters had gradients for {event.backwards} or more backwards, and did not change.",
        hint + " GradScaler skips the step if a gradient is not finite, so check those too." * event.scaled,
        [innermost(sites[event.made]), innermost(sites[event.backward])],
    )
