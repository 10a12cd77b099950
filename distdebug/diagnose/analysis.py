"""The facts that several rules start from, each worked out once."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from distdebug.diagnose import describe, waits
from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.recording.model import Recording
from distdebug.recording.ops import Op, Slot
from distdebug.text import syntax
from distdebug.text.words import capital, group_ranks, who


class Analysis:
    def __init__(self, recording: Recording, hang_timeout: float | None = None) -> None:
        self.recording = recording
        self.ranks = recording.ranks
        self.timed_out = waits.timeout(recording, hang_timeout)
        self.doomed = waits.doomed(recording, timed_out=bool(self.timed_out))

    @cached_property
    def settled(self) -> bool:
        """No rank can do anything more."""
        present = self.recording.recorded
        return bool(present) and all(self.recording.has_ended(rank) or rank.number in self.doomed for rank in present)

    @property
    def over(self) -> bool:
        return self.settled or self.recording.interrupted or self.recording.closed

    def is_paused(self, since: float) -> bool:
        """Some ranks are paused, and the rest have ended or need one of those.

        A breakpoint may be meant for one rank, so it does not wait for the others if it was reached by `since`.
        """
        pauses = {rank.number: rank.run.paused for rank in self.ranks if rank.run.paused}
        paused = set(pauses)
        latest = max([*(pause.t for pause in pauses.values()), *(rank.run.unpaused for rank in self.ranks)])
        if not paused or (latest <= since and all(pause.kind == "breakpoint" for pause in pauses.values())):
            return bool(paused)
        stopped = paused | waits.doomed(self.recording, frozen=paused).keys()
        return all(self.recording.has_ended(rank) or rank.number in stopped for rank in self.ranks)

    @property
    def onset(self) -> float:
        """When a rank last stopped for good."""
        ends = [event.t for rank in self.ranks for event in (rank.run.outcome, rank.exited) if event]
        return max([self.recording.run.t, *ends, *(op.start for op in self.doomed.values())])

    def missing(self, op: Op) -> set[int]:
        return self.needs[op] if op in self.needs else waits.missing(op, self.recording)

    @cached_property
    def needs(self) -> dict[Op, set[int]]:
        """For the op of each doomed rank, the ranks that it lacks."""
        return waits.by_slot(self.doomed.values(), lambda op: waits.missing(op, self.recording))

    def slots(self) -> Iterator[Slot]:
        """The sets of paired ops that this run has added to, in the order that they were begun."""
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
        """Those whose ops differ in an argument or in their stack."""
        return [slot for slot in self._slots if slot.call_key is None]

    def line(self, file: str, number: int) -> Frame:
        lines = self.recording.sources.get(file, "").split("\n")
        return Frame(file, number, "", lines[number - 1].strip() if 0 < number <= len(lines) else "", user=True)

    def lines_matching(self, stack: Stack, pattern: str) -> list[Frame]:
        """The statements in the user's files on a stack that have a match."""
        sources = {frame.file: self.recording.sources.get(frame.file, "") for frame in reversed(user_frames(stack))}
        return [self.line(file, n) for file, text in sources.items() for n in syntax.lines_matching(text, pattern)]

    def assignment_before(self, frame: Frame | None, variable: str) -> list[Frame]:
        """The line that last gave a variable its value, if the source shows one."""
        source = self.recording.sources.get(frame.file, "") if frame else ""
        number = frame and syntax.assignment(source, variable, frame.line, before=True)
        return [self.line(frame.file, number)] if frame and number else []

    def victims(self, besides: Iterable[int]) -> str:
        """A closing remark on the ranks that only waited."""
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
