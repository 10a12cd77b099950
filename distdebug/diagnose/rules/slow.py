"""Where a job that works loses its time."""

import statistics
from bisect import bisect_left
from collections import Counter, defaultdict

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording import wait_times
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, who

# A loss has to be repeated, long enough to matter, and a good part of the run.
_FEWEST_TIMES = 5
_LEAST_SECONDS = 1.0
_LEAST_SHARE = 0.25
_NOTICEABLE = 0.01

_OTHER = "other code"
_SPAN = "the span "
_MOST_ROWS = 8
_HINTS = {
    "data loading": "see what makes its samples slower to load: their size, or the disk that they are on.",
    "forward": "compare the sizes of the ranks' batches, and balance them by length.",
    "backward": "compare the sizes of the ranks' batches, and balance them by length.",
}


def _times(rank: Rank, since: float) -> tuple[dict[str, float], dict[str, ev.Stack]]:
    """Return the seconds in each phase of this run, without waits, and the line that took most of each."""
    seconds: dict[str, dict[ev.Stack, float]] = defaultdict(lambda: defaultdict(float))
    waits = wait_times.merged(rank.run.ops, range(len(rank.run.ops)), 0)
    for each in (*rank.phases.training, *rank.phases.spans):
        if each.start >= since and each.end is not None:
            name = {"data": "data loading", "span": f"{_SPAN}{each.name!r}"}.get(each.kind, each.kind)
            first = bisect_left(waits, (each.start,))
            inside = waits[first : bisect_left(waits, (each.end,), first)]
            waited = sum(min(end, each.end) - start for start, end in inside)
            seconds[name][each.stack] += each.end - each.start - waited
    totals = defaultdict(float, {name: sum(by_line.values()) for name, by_line in seconds.items()})
    return totals, {name: max(by_line, key=by_line.__getitem__) for name, by_line in seconds.items()}


def _duration(rank: Rank) -> float:
    steps = rank.run.steps
    return steps[-1].t - (steps[0].since or steps[0].t) if steps else 0.0


def _arrival(op: Op) -> float:
    """Return when a rank came to an op. A GPU may come long after its host, whose times then say nothing."""
    return op.reached or op.start


@rule(
    "straggler", "slow", Stage.SLOW, "The others keep waiting for one rank. Names the phase in which it loses the time."
)
def straggler(job: Analysis) -> Explanation | None:
    delays: dict[int, list[float]] = {}
    on_gpu: dict[int, float] = defaultdict(float)
    for slot in job.slots():
        ops = sorted(slot.values(), key=_arrival)
        # Between the ends of a transfer, waiting is how a pipeline works.
        if len(ops) > 1 and ops[0].call.op not in ("send", "recv") and ops[0].end is not None:
            last, before = ops[-1], ops[-2]
            stood_still = (
                before.reached or before.waited_since or (before.call.issuer is ev.Issuer.DDP and before.start)
            )
            if stood_still and _arrival(last) - stood_still > _NOTICEABLE:
                delays.setdefault(last.rank, []).append(_arrival(last) - stood_still)
                on_gpu[last.rank] += min(_arrival(last) - stood_still, _arrival(last) - last.start)
    if not delays:
        return None
    slowest = job.ranks[max(delays, key=lambda rank: sum(delays[rank]))]
    lost, run = sum(delays[slowest.number]), max(job.recording.run.t, job.recording.trimmed)
    duration = max(map(_arrival, slowest.run.ops)) - slowest.run.ops[0].start
    usually = lost > 0.7 * sum(map(sum, delays.values()))
    repeated = len(delays[slowest.number]) if max(delays[slowest.number]) < lost / 2 else 1
    if not usually or repeated < _FEWEST_TIMES or lost < max(_LEAST_SECONDS, _LEAST_SHARE * duration):
        return None
    waited = f"the other ranks waited {min(lost, duration):.1f} s of {duration:.1f} s for rank {slowest.number}"
    if on_gpu[slowest.number] > lost / 2:
        return Explanation(
            [slowest.number],
            f"{waited}, whose GPU comes late to the collectives.",
            "Its host had issued them in time, so the GPU is slower than the others or has more to do.",
            "compare the sizes of the ranks' batches. If they are equal, check that GPU's clocks and temperature, and "
            "who else uses it, with nvidia-smi.",
            locate([([slowest.number], max(slowest.run.ops, key=lambda op: _arrival(op) - op.start).stack)]),
        )
    own, stacks = _times(slowest, run)
    others = [_times(rank, run)[0] for rank in job.ranks if rank is not slowest and rank.run.ops]
    usual = {phase: statistics.median(times[phase] for times in others) for phase in own}
    enough = [phase for phase in usual if own[phase] - usual[phase] > lost / 2]
    # A span around the whole step is as slow as the phase inside it, and says less.
    phase = min(enough, key=lambda phase: (phase.startswith(_SPAN), own[phase]), default=_OTHER)
    shown = sorted(usual, key=lambda name: usual[name] - own[name])[:_MOST_ROWS]
    rows = [[name, f"{own[name]:.1f} s", f"{usual[name]:.1f} s"] for name in usual if name in shown]
    stack = stacks.get(phase, ())
    return Explanation(
        [slowest.number],
        f"{waited}, which spends longer in {phase}{describe.at(stack)}.",
        columns([["", f"rank {slowest.number}", "the others"], *rows]) if rows else "",
        _HINTS.get(phase, "job.profile(5) shows its slow lines. Work that one rank does holds up all of them."),
        locate([([slowest.number], stack)]),
    )


@rule("starved", "slow", Stage.SLOW, "Ranks spend most of their time waiting for their DataLoader.")
def starved(job: Analysis) -> Explanation | None:
    shares = {}
    for rank in job.ranks:
        kinds = Counter(step.kind for step in rank.run.steps)
        batches = [step.t - step.since for step in rank.run.steps if step.kind == "batch"]
        loading = sum(batches)
        trains = min(kinds["batch"], kinds["forward"]) >= _FEWEST_TIMES
        # One slow batch is the workers starting.
        if trains and max(batches) < loading / 2 and loading >= max(_LEAST_SECONDS, 2 * _LEAST_SHARE * _duration(rank)):
            shares[rank.number] = loading / _duration(rank)
    if not shares:
        return None
    ranks, first = sorted(shares), job.ranks[min(shares)]
    longest = max((step for step in first.run.steps if step.kind == "batch"), key=lambda step: step.t - step.since)
    stack = first.sites[longest.site]
    return Explanation(
        ranks,
        f"{who(ranks)} spent {statistics.mean(shares.values()):.0%} of the time waiting for the "
        f"DataLoader{describe.at(stack)}.",
        "",
        "raise num_workers, pass persistent_workers=True, or do the slow part of __getitem__ once, beforehand.",
        locate([(ranks, stack)]),
    )
