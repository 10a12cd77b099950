"""An optimizer steps parameters that the model no longer uses."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, silent
from distdebug.text.words import listing, ordinal, who

_REPLACERS = r"\b(fully_shard|FSDP|FullyShardedDataParallel|parallelize_module|to_empty|deepcopy)\(|assign=True"


def find(job: Analysis) -> Iterator[Finding]:
    untrained = job.recording.checks.untrained
    events = {rank: event for rank, each in sorted(untrained.items()) for event in each.values() if event.orphans}
    if not events:
        return
    ranks = sorted(events)
    event, sites = events[ranks[0]], job.ranks[ranks[0]].sites
    stack = sites.get(event.made, ())
    made = describe.innermost(stack)
    candidates = job.lines_matching(stack, _REPLACERS)
    later = [frame for frame in candidates if made and frame.file == made.file and frame.line > made.line][:1]
    orphans = listing([f"`{name}`" for name in event.orphans], 3)
    subject = f"`{event.model}`" if event.whole else orphans
    verb = "trains" if event.whole or len(event.orphans) == 1 else "train"
    where = "" if len(ranks) == len(job.ranks) else f"on {who(ranks)}, "
    yield silent(
        "stale-optimizer",
        ranks,
        f"{where}{subject} never {verb}: "
        f"the optimizer made{describe.at(stack)} holds parameters that the model no longer uses.",
        f"From the {ordinal(event.step)} step on, {orphans} got gradients that no optimizer uses, and "
        f"{'none' if event.whole else 'some'} of the optimizer's parameters got {'any' if event.whole else 'none'}. "
        "fully_shard, FSDP and assigning a new layer all put new parameters in place of the old.",
        "create the optimizer last, after the model has been sharded, wrapped and changed.",
        [made, *later, describe.innermost(sites[event.site])],
    )
