"""Where each rank is."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from distdebug.diagnose import describe
from distdebug.recording.events import Stack, user_frames
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, paragraphs, who
from distdebug.views.display import View

MAIN = "MainThread"


@dataclass(frozen=True)
class Thread:
    rank: int
    name: str
    stack: Stack
    """The frames, outermost call first. Each frame has `file`, `line`, `function`, `code` and `user`."""
    remark: str = ""


@dataclass(frozen=True, repr=False)
class Stacks(View):
    threads: list[Thread]
    notes: list[str] = field(default_factory=list)
    _blamed: Collection[int] = field(default=(), compare=False)

    def _text(self) -> str:
        groups: dict[Hashable, list[Thread]] = {}
        for thread in self.threads:
            if thread.name == MAIN or user_frames(thread.stack) or "worker" in thread.name:
                places = tuple(frame if frame.user else (frame.file, frame.function) for frame in thread.stack)
                groups.setdefault((thread.name, places, thread.remark, self._is_blamed(thread)), []).append(thread)
        # After the blamed ranks, the odd one out is usually the one to look at.
        order = sorted(groups.values(), key=lambda it: (not self._is_blamed(it[0]), it[0].name != MAIN, len(it)))
        return paragraphs(*(_text(threads, self._is_blamed(threads[0])) for threads in order), *self.notes)

    def _is_blamed(self, thread: Thread) -> bool:
        return thread.name == MAIN and thread.rank in self._blamed


def _text(threads: list[Thread], is_blamed: bool) -> str:
    first, stack = threads[0], threads[0].stack
    ranks = who(thread.rank for thread in threads) + " (blamed)" * is_blamed
    heading = ", ".join(filter(None, (ranks, "" if first.name == MAIN else first.name, first.remark)))
    users = [[frame.place, f"in {frame.function}", frame.code] for frame in reversed(user_frames(stack))]
    below = stack[max((i + 1 for i, frame in enumerate(stack) if frame.user), default=0) :]
    library = [[frame.function, frame.place if frame.line else frame.file] for frame in reversed(below)]
    parts = [
        heading,
        users and columns(users),
        library and "  inside, innermost first:\n" + columns(library, "    "),
    ]
    return "\n".join(part for part in parts if part)


def recorded(recording: Recording, blamed: Collection[int] = ()) -> Stacks:
    """Return the last stack that the recording has of each rank."""
    return Stacks([Thread(rank.number, MAIN, *_last(rank, recording)) for rank in recording.ranks], [], blamed)


def _last(rank: Rank, recording: Recording) -> tuple[Stack, str]:
    if rank.exited and not rank.run.outcome:
        stack = rank.exiting.stack if rank.exiting else rank.exited.stack
        return stack, f"ended with {rank.exited.signal or f'code {rank.exited.code}'}"
    if rank.stopped and rank.stopped.stack:
        return rank.stopped.stack, f"when {rank.stopped.signal} ended it"
    if recording.manifest.source == "attach" and rank.run.sample:
        return rank.run.sample.stack, ""
    if rank.run.interrupted_at and not rank.run.interrupt_failed and recording.closed:
        return rank.run.interrupted_at, "when it was interrupted"
    if recording.interrupted and not recording.closed:
        return (), "idle"
    if rank.error:
        return rank.error.stack, f"where it raised {rank.error.type}"
    if recording.has_ended(rank):
        return (), "idle" if recording.run.cell and not recording.closed else "finished"
    if rank.run.paused:
        return rank.sites[rank.run.paused.site], "paused"
    if ops := rank.waits_for:
        return ops[0].stack, f"as recorded, waiting in {describe.op_text(ops[0])}"
    return (rank.run.sample.stack, "when last seen") if rank.run.sample else ((), "no stack was recorded")
