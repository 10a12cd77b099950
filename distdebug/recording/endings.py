"""Reports on a recording in format 1 from its end, so that one of any size opens at once.

That format has no summaries, and making them takes a pass over the files. The end is enough for most hangs and crashes.
"""

from collections import Counter
from dataclasses import dataclass

from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.recording.decoding import Batch

_DETAILS = (ev.Issued, ev.Completed, ev.Waiting, ev.Resumed, ev.Step, ev.Ended, ev.Shuffled)


@dataclass
class Ends:
    """The first and the last events of a rank's only run."""

    rank: int
    first: Batch
    last: Batch

    def __post_init__(self) -> None:
        both = [*self.first, *self.last]
        self.calls = {it.id: it for it in both if isinstance(it, ev.Call)}
        self.sizes = {it.id: len(it.members) for it in both if isinstance(it, ev.Group)}
        self.ops = {index: it for index, it in enumerate(self.last) if isinstance(it, ev.Issued)}

    def collectives(self, nproc: int) -> dict[tuple[str, int], int]:
        """Return where the collectives of all ranks are among the last events, by their group and number."""
        others = (*signatures.CREATIONS, *signatures.TRANSFERS)
        groups = {it.id: it.group for it in self.calls.values() if it.op not in others}
        shared = {id: group for id, group in groups.items() if self.sizes.get(group) == nproc}
        return {(shared[op.call], op.seq): index for index, op in self.ops.items() if op.call in shared}

    def ends_with(self, *kinds: type[ev.Event]) -> bool:
        return any(isinstance(it, kinds) for it in self.last[max(self.ops) :])

    def stands_alone(self, cut: int) -> bool:
        """Whether the events from `cut` on need no earlier op, and no call from the unread middle."""
        ids = {op.id for index, op in self.ops.items() if index >= cut}
        waited = next((it.ops for it in reversed(self.last) if isinstance(it, ev.Waiting)), ())
        return (
            all(op.call in self.calls for op in self.ops.values())
            and (ids.issuperset(waited) or not self.ends_with(ev.Waiting))
            # A recv from any source is numbered by counting all those before it.
            and not any(isinstance(it, ev.Completed) and it.source is not None for it in self.last)
        )

    def steps(self, cut: int) -> frozenset[object]:
        kinds = Counter[object]((it.kind, it.grad, it.no_sync) for it in self.last[cut:] if isinstance(it, ev.Step))
        kinds.update((it.unit, it.after) for it in self.last[cut:] if isinstance(it, ev.Transition))
        return frozenset(kinds.items())

    def from_cut(self, cut: int) -> Batch:
        """Return the events from `cut` on, after the definitions and checks that are known from before."""
        before = [it for it in (*self.first, *self.last[:cut]) if isinstance(it, ev.Event)]
        kept = [it for it in before if not isinstance(it, _DETAILS) and it.retention is not ev.Retention.DROPPED]
        counts: dict[str, int] = {}
        for index, op in self.ops.items():
            if (channel := signatures.channel(self.calls[op.call], self.rank)) not in counts or index < cut:
                counts[channel] = op.seq - (index >= cut)
        t = self.ops[cut].t
        unknown = ev.TimeSpent(before[0].t if before else t, (0.0,) * len(ev.PHASES), t=t)
        return [*kept, unknown, ev.Dropped((), counts, t=t), *self.last[cut:]]


def joined(ranks: list[Ends]) -> list[Batch] | None:
    """Return each rank's events from a collective that all were in, or None if the report needs the middle too."""
    found = [rank.collectives(len(ranks)) for rank in ranks]
    shared = next((key for key in found[0] if all(key in each for each in found)), None)
    # Without a fault at the end, the report would say "ok" of what it has not seen.
    if shared is None or not any(rank.ends_with(ev.Waiting, ev.Failed) for rank in ranks):
        return None
    cuts = [(rank, each[shared]) for rank, each in zip(ranks, found, strict=True)]
    # A finding about ranks that took different steps says how many each took.
    is_deadlock = all(rank.ends_with(ev.Waiting, ev.Finished) for rank in ranks)
    if is_deadlock and len({rank.steps(cut) for rank, cut in cuts}) > 1:
        return None
    return [rank.from_cut(cut) for rank, cut in cuts] if all(rank.stands_alone(cut) for rank, cut in cuts) else None
