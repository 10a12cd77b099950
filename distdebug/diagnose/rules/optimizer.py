"""An optimizer steps parameters that the model no longer uses."""

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.text.words import listing, ordinal, who

_REPLACERS = {"fully_shard", "FullyShardedDataParallel", "parallelize_module", "to_empty", "deepcopy"}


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
