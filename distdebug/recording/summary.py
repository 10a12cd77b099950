"""Shortens one writer's events to a summary, which is itself a short stream of events in order of time.

What is left of each kind of event is declared beside it, as its `retention`. A summary can be summarized again, with
the events that follow it, and stays exact in what it counts.
"""

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from distdebug.recording import events as ev
from distdebug.recording import folding, signatures
from distdebug.recording.decoding import DAMAGED, Batch, decode
from distdebug.recording.events import Retention
from distdebug.recording.fsdp import begins_forward

MOST_NEEDED = 10_000
"""How many events of each needed kind are kept. A rank's probe caches as many calls, and refers to no earlier one."""
_MOST_SAMPLES = 512
_FEWEST_KEPT = 8
_MOST_DAMAGED = 100
_SHORTEST_STRETCH = 0.125
_MOST_AT_ONCE = 2**23
_CALL_OR_START = re.compile(rb'\{"event":"(?:Call|Started)".*\n')
_PHASE_OF = {"batch": "data", "exhausted": "data", "optimizer": "optimizer"}


def summarize(start: Iterable[bytes], middle: Iterable[bytes], rank: int, budget: float) -> bytes:
    """Return the summary of the events in `middle`, for a reader that has read those in `start`.

    Both are blocks of whole lines. The summary takes at most `budget` bytes, apart from the needed kinds.
    """
    calls: dict[int, ev.Call] = {}
    for block in start:
        for event in decode(b"".join(_CALL_OR_START.findall(block))):
            _learn(calls, event)
    summary, taken = _Summary(dict(calls), rank), 0
    for block in middle:
        summary.add(decode(block))
        if (taken := taken + len(block)) > _MOST_AT_ONCE + budget:  # so that memory stays bounded
            so_far, summary, taken = summary.lines(budget), _Summary(dict(calls), rank), 0
            summary.add(decode(so_far))
    return summary.lines(budget)


def _learn(calls: dict[int, ev.Call], event: object) -> None:
    """Keep track of the calls whose ops may be dropped. The few ops that make or destroy a group never are."""
    if isinstance(event, ev.Started):
        calls.clear()
    elif isinstance(event, ev.Call) and event.op not in signatures.CREATIONS:
        calls[event.id] = event


class _Clock:
    """Shares out a rank's time between the phases, as its events go by."""

    def __init__(self) -> None:
        self.stretches: list[ev.TimeSpent] = []
        self.now = self._since = 0.0
        self._seconds = dict.fromkeys(ev.PHASES, 0.0)

    def spend(self, phase: str, until: float) -> None:
        if not self.now:
            self.now = self._since = until
        elif until > self.now:
            self._seconds[phase] += until - self.now
            self.now = until
            if until - self._since >= _SHORTEST_STRETCH:
                self.end_stretch()

    def end_stretch(self) -> None:
        if self.now > self._since:
            self.stretches.append(ev.TimeSpent(self._since, tuple(self._seconds.values()), t=self.now))
        self._since, self._seconds = self.now, dict.fromkeys(ev.PHASES, 0.0)

    def take(self, stretch: ev.TimeSpent) -> None:
        """Go on from a stretch of an earlier summary. It already has the time of the events that were kept in it."""
        while self.stretches and self.stretches[-1].t > stretch.since:
            self.stretches.pop()
        self.stretches.append(stretch)
        self.now = self._since = stretch.t
        self._seconds = dict.fromkeys(ev.PHASES, 0.0)

    def stop(self) -> None:
        self.end_stretch()
        self.now = self._since = 0.0

    def coarse(self) -> list[ev.TimeSpent]:
        """Return the stretches, with neighbours joined until they are few."""
        longest = 2 * sum(each.t - each.since for each in self.stretches) / _MOST_SAMPLES
        joined = self.stretches[:1]
        for each in self.stretches[1:]:
            if joined[-1].t == each.since and each.t - joined[-1].since <= longest:
                last = joined.pop()
                seconds = (round(a + b, 6) for a, b in zip(last.seconds, each.seconds, strict=True))
                each = ev.TimeSpent(last.since, tuple(seconds), t=each.t)
            joined.append(each)
        return joined


class _Summary:
    def __init__(self, calls: dict[int, ev.Call], rank: int) -> None:
        self._calls = calls
        self._rank = rank
        self._kept: dict[int, ev.Event] = {}
        """In order. An op that has yet to complete is there under its id, and all else under a negative number."""
        self._keys = itertools.count(-1, -1)
        self._counts: list[ev.Event] = []
        self._clock = _Clock()
        self._channels: Counter[str] = Counter()
        self._damaged = 0
        self._begin_run()

    def _begin_run(self) -> None:
        self._steps: list[ev.Step] = []
        self._open: list[tuple[str, int]] = []
        """The kind and the key of each step that has begun, and is kept until it ends."""
        self._phase = "other"
        self._by_call: dict[int, int] = defaultdict(int)
        self._by_stack: Counter[tuple[int, ...]] = Counter()
        self._transitions = 0
        self._forwards: Counter[int] = Counter()
        self._latest = 0.0
        self._waits: list[int] = []
        """The keys of the events about waits, since the last wait that may matter."""

    def add(self, batch: Batch) -> None:
        kept, calls, spend = self._kept, self._calls, self._clock.spend
        for event in batch:
            if type(event) is ev.Issued:
                kept[event.id] = event
            elif type(event) is ev.Completed and type(issued := kept.get(event.op)) is ev.Issued:
                if issued.call not in calls:
                    self._keep(event)
                    continue
                del kept[event.op]
                self._by_call[issued.call] += 1
                self._latest = event.t
                if event.source is not None:
                    self._channels[signatures.transfer_channel(calls[issued.call], event.source, self._rank)] += 1
                spend(self._phase, event.since or event.t)
                spend("wait", event.t)
            elif isinstance(event, ev.Event):
                self._add_other(event)
            else:
                self._damaged += event is None

    def _add_other(self, event: ev.Event) -> None:
        match event:
            case ev.Step():
                self._add_step(event)
            case ev.Ended():
                self._end_step(event)
            case ev.Transition():
                self._transitions += 1
                self._forwards[event.unit] += begins_forward(event)
                self._latest = event.t
            case _ if event.retention is Retention.DROPPED:
                pass
            case ev.Dropped():
                self._by_stack.update(dict(event.ops))
                self._channels = Counter(event.channels)
                self._transitions += event.transitions
                self._forwards.update(event.forwards)
                self._latest = event.t
            case ev.TimeSpent():
                self._clock.take(event)
            case ev.Waiting():
                self._waits.append(self._keep(event))
            case ev.Resumed():
                self._resume(event)
            case ev.Started() | ev.RunBegan() | ev.Finished() | ev.Failed():
                self._end_run()
                if isinstance(event, ev.Started):
                    self._leave_process()
                self._keep(event)
            case ev.Paused():
                self._clock.stop()
                self._keep(event)
            case _:
                _learn(self._calls, event)
                self._keep(event)

    def _keep(self, event: ev.Event) -> int:
        self._kept[key := next(self._keys)] = event
        return key

    def _add_step(self, step: ev.Step) -> None:
        if not step.folded:
            self._clock.spend(self._phase, step.since or step.t)
            self._clock.spend(_PHASE_OF.get(step.kind, self._phase), step.t)
        if step.kind in ("forward", "backward", "span") and not step.folded:
            self._open.append((step.kind, self._keep(step)))
            self._phase = self._phase if step.kind == "span" else step.kind
        else:
            self._steps.append(step)

    def _end_step(self, ended: ev.Ended) -> None:
        self._clock.spend(self._phase if ended.kind == "span" else ended.kind, ended.t)
        if begun := next((each for each in reversed(self._open) if each[0] == ended.kind), None):
            self._open.remove(begun)
            self._steps.append(self._kept.pop(begun[1]))  # type: ignore[arg-type]
            self._phase = next((kind for kind, _ in reversed(self._open) if kind != "span"), "other")
        else:
            self._keep(ended)

    def _resume(self, resumed: ev.Resumed) -> None:
        """Drop a wait that ended because its ops completed. Any other may have been a hang that was interrupted."""
        keys, self._waits = self._waits, []
        if all(self._kept.keys().isdisjoint(getattr(self._kept[key], "ops", ())) for key in keys):
            for key in keys:
                del self._kept[key]
            self._waits.append(self._keep(resumed))
        else:
            self._keep(resumed)

    def _end_run(self) -> None:
        for id, n in self._by_call.items():
            call = self._calls[id]
            self._by_stack[(call.thread.site, call.site) if call.thread else (call.site,)] += n
            channel = signatures.channel(call, self._rank)
            self._channels[channel] = self._channels.pop(channel, 0) + n  # the ones in use come last
        counts: list[ev.Event] = [*folding.fold(self._steps)]
        if self._latest:
            channels = dict(list(self._channels.items())[-MOST_NEEDED:])
            ops, forwards = (*self._by_stack.items(),), dict(self._forwards)
            counts.append(ev.Dropped(ops, channels, self._transitions, forwards, t=self._latest))
        self._counts += sorted(counts, key=_time)
        self._clock.stop()
        self._begin_run()

    def _leave_process(self) -> None:
        """Ids start again in the next process."""
        events = list(self._kept.values())
        self._kept.clear()
        self._kept.update(zip(self._keys, events, strict=False))
        self._calls.clear()
        self._channels.clear()

    def lines(self, budget: float) -> bytes:
        self._end_run()
        events = list(heapq.merge(self._kept.values(), self._counts, self._clock.coarse(), key=_time))
        return DAMAGED * min(self._damaged, _MOST_DAMAGED) + b"".join(_within(budget, events))


def _time(event: ev.Event) -> float:
    return event.t


def _within(budget: float, events: list[ev.Event]) -> list[bytes]:
    """Return the lines of as many of the events as the budget and their kinds' `retention` allow."""
    lines = [msgspec.json.encode(event) + b"\n" for event in events]
    kinds: dict[type[ev.Event], list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        kinds[type(event)].append(index)
    if sum(map(len, lines)) > budget and ev.Started in kinds:  # processes that were replaced go first
        for kind in kinds.keys() - {ev.Started, ev.Finished, ev.Failed}:
            kinds[kind] = [index for index in kinds[kind] if index > kinds[ev.Started][-1]]
    chosen = _roots(events)
    for kind, indices in list(kinds.items()):
        if kind.retention is Retention.NEEDED:
            chosen.update(kinds.pop(kind)[-MOST_NEEDED:])
        elif kind.retention is Retention.SAMPLED and len(indices) > _MOST_SAMPLES:
            spacing = 2 * (events[indices[-1]].t - events[indices[0]].t) / _MOST_SAMPLES or 1.0
            kinds[kind] = [*{(events[i].t // spacing, getattr(events[i], "device", "")): i for i in indices}.values()]
    sizes = {kind: sum(len(lines[index]) for index in indices) for kind, indices in kinds.items()}
    while sum(sizes.values()) > budget and (long := [it for it in kinds if len(kinds[it]) > 2 * _FEWEST_KEPT]):
        kind = max(long, key=sizes.__getitem__)
        kinds[kind] = _thinned(kinds[kind], events)
        sizes[kind] = sum(len(lines[index]) for index in kinds[kind])
    return [lines[index] for index in sorted(chosen.union(*kinds.values()))]


def _thinned(indices: list[int], events: list[ev.Event]) -> list[int]:
    """Drop a quarter of some events: the most dispensable, and among those that are alike, the ones in the middle."""
    ranked = sorted((events[it].dispensability, min(n, len(indices) - 1 - n), it) for n, it in enumerate(indices))
    return sorted(index for *_, index in ranked[: 2 * max(len(indices) * 3 // 8, _FEWEST_KEPT)])


def _roots(events: list[ev.Event]) -> set[int]:
    """Return the indices of the events that stay however old they are: the latest launch, and the calls of kept ops."""
    launch, calls, roots = set[int](), dict[int, int](), set[int]()
    for index, event in enumerate(events):
        if isinstance(event, ev.Started):
            calls, roots = {}, set()
        elif isinstance(event, ev.RunStarted) and event.fresh:
            launch = {index}
        elif isinstance(event, ev.Call):
            calls[event.id] = index
        elif isinstance(event, ev.Issued) and event.call in calls:
            roots.add(calls[event.call])
    return launch | roots
