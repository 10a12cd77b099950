"""Where a job that works loses its time."""

import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.stragglers import (
    FEWEST_TIMES,
    LEAST_SECONDS,
    LEAST_SHARE,
    Stragglers,
    arrival,
    find_stragglers,
)
from distdebug.recording import events as ev
from distdebug.recording import wait_times
from distdebug.recording.phase_totals import NAMES, exclusive, near, training
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, group_ranks, paragraphs, who

_LATELY = 60.0
"""A running job's latest seconds are also judged alone, since a rank may turn slow after hours."""
_MOST_SPANS = 3
_MOST_CAUSES = 4
_GPU = "gpu"
_BALANCE = "compare the sizes of the ranks' batches, and balance them by length."
_HINTS = {
    "data": "see what makes its samples slower to load: their size, or the disk that they are on.",
    "forward": _BALANCE,
    "backward": _BALANCE,
    _GPU: "compare the sizes of the ranks' batches. If they are equal, check that GPU's clocks and temperature, and "
    "who else uses it, with nvidia-smi.",
}
_SHARE_THE_WORK = "do that work less often, in the background, or split between the ranks: the others wait for it."


@dataclass(frozen=True)
class _Part:
    """A phase, or one of the user's spans."""

    kind: str
    span: str = ""

    def __str__(self) -> str:
        return f"the span {self.span!r}" if self.kind == "span" else NAMES[self.kind]


class _Times:
    """How a rank spent a stretch of time."""

    def __init__(self, rank: Rank, start: float, end: float) -> None:
        self.seconds: dict[_Part, float] = defaultdict(float)
        self.lines: dict[_Part, dict[ev.Stack, float]] = defaultdict(lambda: defaultdict(float))
        """For each part, a weight for each of its lines."""
        waits = wait_times.merged(rank.ops, near(rank.ops, start, end), end)
        for kind, since, until in exclusive(rank, start, end, end):
            self.seconds[_Part(kind)] += max(min(until, end) - max(since, start), 0)
            for stack, times in rank.phases.lines_seen(since, until).items() if kind == "other" else ():
                self.lines[_Part(kind)][stack] += times
        for each in (*training(rank, start, end, end), *rank.phases.spans):
            since, until = max(each.start, start), min(each.end or end, end)
            if since < until:
                part = _Part(each.kind, each.name if each.kind == "span" else "")
                inside = waits[bisect_left(waits, (since,)) : bisect_left(waits, (until,))]
                self.lines[part][each.stack] += until - since - sum(min(b, until) - a for a, b in inside)
        self.seconds |= {part: sum(lines.values()) for part, lines in self.lines.items() if part.kind == "span"}

    def line(self, part: _Part) -> ev.Stack:
        return max(self.lines[part], key=self.lines[part].__getitem__, default=())


@dataclass(frozen=True)
class _Cause:
    part: _Part
    stack: ev.Stack
    seen: ev.Stack = ()
    """For a span, the line of other code that the rank was seen on most."""

    def said_of(self, ranks: list[int]) -> str:
        if self.part.kind == _GPU:
            return f"{'has a GPU that comes' if len(ranks) == 1 else 'have GPUs that come'} late to the collectives"
        return f"spend{'s' * (len(ranks) == 1)} longer in {self.part}{describe.at(self.stack)}"


@rule(
    "straggler",
    "slow",
    Stage.SLOW,
    "The others keep waiting for one rank, or for a few. Names the phase in which each loses the time.",
)
def straggler(job: Analysis) -> Explanation | None:
    # Waiting for a rank that the user has paused is no loss.
    since = max(job.recording.run.t, job.recording.trimmed, *(rank.run.unpaused for rank in job.ranks))
    lately = max(rank.run.last_progress for rank in job.ranks) - _LATELY
    if found := find_stragglers(job, since):
        return _explain(job, found, "")
    if not job.over and lately > since and (found := find_stragglers(job, lately)):
        return _explain(job, found, "the last ")
    return None


def _explain(job: Analysis, found: Stragglers, which: str) -> Explanation:
    times = {rank.number: _Times(rank, found.start, found.end) for rank in job.ranks if rank.run.ops}
    others = [each for rank, each in times.items() if rank not in found.lost]
    parts = dict.fromkeys([*map(_Part, NAMES), *(part for rank in found.lost for part in times[rank].seconds)])
    usual = {part: statistics.median(each.seconds[part] for each in others) for part in parts}
    causes = group_ranks({rank: _cause(job.ranks[rank], found, times[rank], usual) for rank in found.lost})
    slow, duration = list(found.lost), found.end - found.start
    summary = f"the other ranks waited {max(found.lost.values()):.1f} s of {which}{duration:.1f} s for {who(slow)}"
    if len(causes) == 1:
        summary += f", which {causes[0][1].said_of(slow)}."
    else:
        summary += f": {'; '.join(f'{who(ranks)} {it.said_of(ranks)}' for ranks, it in causes[:_MOST_CAUSES])}."
    stacks = [(ranks, stack) for ranks, cause in causes for stack in (cause.stack, cause.seen) if stack]
    frames = ((ranks, describe.innermost(stack)) for ranks, stack in stacks[:_MOST_CAUSES])
    quoted = columns([[who(ranks), frame.place, frame.code] for ranks, frame in frames if frame])
    on_hosts = {rank: times[rank] for rank in slow if rank not in found.on_gpu}
    gpu = "The host had issued the collectives in time, so the GPU is slower than the others or has more to do."
    hint = _hint(causes) + (_offer_profile(job) if on_hosts else "")
    evidence = paragraphs(quoted, _table(on_hosts, usual), gpu * bool(found.on_gpu))
    return Explanation(slow, summary, evidence, hint, locate(stacks))


def _cause(rank: Rank, found: Stragglers, times: _Times, usual: dict[_Part, float]) -> _Cause:
    if rank.number in found.on_gpu:
        return _Cause(_Part(_GPU), max(rank.run.ops, key=lambda op: arrival(op) - op.start).stack)
    excess = {part: times.seconds[part] - seconds for part, seconds in usual.items() if part.kind != "wait"}
    phase = max((part for part in excess if part.kind != "span"), key=excess.__getitem__)
    spans = [part for part in excess if part.kind == "span" and excess[part] > found.lost[rank.number] / 2]
    # A span around a known phase is as slow as that phase, and says less.
    if phase.kind == "other" and spans:
        span = min(spans, key=times.seconds.__getitem__)
        return _Cause(span, times.line(span), times.line(phase))
    return _Cause(phase, times.line(phase))


def _table(slow: dict[int, _Times], usual: dict[_Part, float]) -> str:
    shown = dict(list(slow.items())[:_MOST_CAUSES])
    seconds = {part: [*(each.seconds[part] for each in shown.values()), usual[part]] for part in usual}
    spans = sorted((part for part in usual if part.kind == "span"), key=lambda part: usual[part] - max(seconds[part]))
    parts = [part for part in usual if part not in spans[_MOST_SPANS:] and any(seconds[part])]
    rows = [[str(part), *(f"{each:.1f} s" for each in seconds[part])] for part in parts]
    return columns([["", *(f"rank {rank}" for rank in shown), "the others"], *rows]) if shown else ""


def _hint(causes: list[tuple[list[int], _Cause]]) -> str:
    hints = group_ranks({rank: _HINTS.get(it.part.kind, _SHARE_THE_WORK) for ranks, it in causes for rank in ranks})
    return hints[0][1] if len(hints) == 1 else "on " + " On ".join(f"{who(ranks)}, {hint}" for ranks, hint in hints)


def _offer_profile(job: Analysis) -> str:
    if job.recording.manifest.observed:
        return ""
    if job.over:
        return " For a flame graph, run it again and call job.profile(5) while it runs."
    return " For a flame graph, call job.profile(5) now, while the ranks run."


def _duration(steps: list[ev.Step]) -> float:
    return steps[-1].t - (steps[0].since or steps[0].t) if steps else 0.0


@rule("starved", "slow", Stage.SLOW, "Ranks spend most of their time waiting for their DataLoader.")
def starved(job: Analysis) -> Explanation | None:
    shares = {}
    for rank in job.ranks:
        steps = [step for step in rank.run.steps if step.t >= job.recording.trimmed]
        kinds = Counter(step.kind for step in steps)
        batches = [step.t - step.since for step in steps if step.kind == "batch"]
        loading = sum(batches)
        trains = min(kinds["batch"], kinds["forward"]) >= FEWEST_TIMES
        # One slow batch is the workers starting.
        if trains and max(batches) < loading / 2 and loading >= max(LEAST_SECONDS, 2 * LEAST_SHARE * _duration(steps)):
            shares[rank.number] = loading / _duration(steps)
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
