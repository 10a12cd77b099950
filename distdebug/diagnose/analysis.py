"""The latest run of a job as the rules see it."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from distdebug.diagnose import describe, waits
from distdebug.diagnose.errors import lost_peer, timed_out
from distdebug.diagnose.source import Source
from distdebug.diagnose.topology import Topology
from distdebug.recording.model import Recording
from distdebug.recording.ops import Op, Slot
from distdebug.text.words import capital, group_ranks, who


class Analysis:
    """A recording, with the facts that several rules start from. Each is worked out once."""

    def __init__(self, recording: Recording, hang_timeout: float | None = None) -> None:
        self.recording = recording
        self.ranks = recording.ranks
        self.timed_out = waits.timeout(recording, hang_timeout)
        self.hung = waits.hung_ranks(recording, timed_out=bool(self.timed_out))
        """The ranks that are proved to wait for ever, each with its op."""
        self.topology = Topology(recording)
        self.source = Source(recording.sources, lambda: (it for rank in self.ranks for it in rank.sites.values()))

    @cached_property
    def settled(self) -> bool:
        """Whether no rank can do anything more."""
        present = self.recording.recorded
        return bool(present) and all(self.recording.has_ended(rank) or rank.number in self.hung for rank in present)

    @cached_property
    def crashed_instead(self) -> bool:
        """Whether ops that would hang a launched job have crashed one that distdebug only recorded.

        gloo aborts on sizes that differ, and a rank that finishes takes its connections with it.
        """
        for rank in self.ranks if self.recording.manifest.source == "record" else ():
            aborted = rank.stopped is not None and rank.stopped.signal == "SIGABRT"
            cut_off = lost_peer(rank.error) and not timed_out(rank.error)
            for op in waits.stopped_in(rank):
                if aborted and op.slot.mismatched and "nccl" not in op.group.backend:
                    return True
                if cut_off and any(self.ranks[number].finished for number in self.missing(op)):
                    return True
        return False

    @property
    def over(self) -> bool:
        """Whether the run has settled or was stopped."""
        return self.settled or self.recording.interrupted or self.recording.closed

    def is_paused(self, since: float) -> bool:
        """Whether some ranks are paused, and the rest have ended or wait for a paused one.

        A breakpoint may be meant for one rank, so it does not wait for the others if it was reached by `since`.
        """
        pauses = {rank.number: rank.run.paused for rank in self.ranks if rank.run.paused}
        paused = set(pauses)
        latest = max([*(pause.t for pause in pauses.values()), *(rank.run.unpaused for rank in self.ranks)])
        if not paused or (latest <= since and all(pause.kind == "breakpoint" for pause in pauses.values())):
            return bool(paused)
        stopped = paused | waits.hung_ranks(self.recording, frozen=paused).keys()
        return all(self.recording.has_ended(rank) or rank.number in stopped for rank in self.ranks)

    @property
    def onset(self) -> float:
        """When a rank last stopped for good."""
        ends = [event.t for rank in self.ranks for event in (rank.run.outcome, rank.exited) if event]
        return max([self.recording.run.t, *ends, *(op.start for op in self.hung.values())])

    def missing(self, op: Op) -> set[int]:
        return self.needs[op] if op in self.needs else waits.missing(op, self.recording)

    @cached_property
    def needs(self) -> dict[Op, set[int]]:
        """For the op of each hung rank, the ranks that it lacks."""
        return waits.by_slot(self.hung.values(), lambda op: waits.missing(op, self.recording))

    def slots(self) -> Iterator[Slot]:
        """Yield this run's collectives and transfers, each as its ranks' ops, in the order that they were begun."""
        return iter(self._slots)

    @cached_property
    def _slots(self) -> list[Slot]:
        slots: list[Slot] = []
        # Earlier runs of a notebook may have left many more than this one has.
        if any(len(rank.run.ops) < len(rank.ops) for rank in self.ranks):
            slots += {id(op.slot): op.slot for rank in self.ranks for op in rank.run.ops}.values()
        else:
            slots += (slot for channel in self.recording.channels.values() for slot in channel.slots.values())
        return sorted(slots, key=lambda slot: slot.start)

    @cached_property
    def differing_slots(self) -> list[Slot]:
        """The slots whose ops differ in an argument or in their stack."""
        return [slot for slot in self._slots if slot.call_key is None]

    def victims(self, besides: Iterable[int]) -> str:
        """Say where the other ranks, which only waited, are."""
        skip = set(besides)
        states = {}
        for rank in self.ranks:
            if rank.number not in skip and (ops := waits.stopped_in(rank)):
                states[rank.number] = (rank.error is not None, ops[0].call.op, describe.at(ops[0].stack))
        lines = [
            f"{who(ranks, 'failed')} only because of this, in {op}{at}."
            if failed
            else f"{who(ranks, 'is', 'are')} only waiting, in {op}{at}."
            for ranks, (failed, op, at) in group_ranks(states)
        ]
        return "\n".join(map(capital, lines[:4]))
