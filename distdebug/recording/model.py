"""A recording in memory: the events, linked up into each rank's state and each channel's ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from distdebug.recording import events as ev
from distdebug.recording.checks import Checks
from distdebug.recording.folder import Loss, Manifest
from distdebug.recording.ops import Channel
from distdebug.recording.provenance import Provenance
from distdebug.recording.ranks import Rank

SAMPLE_PERIOD = 5.0
"""Seconds between a rank's signs of life, where there is no launcher to watch it."""


@dataclass
class Damage:
    """What a recording lacks. It is true if events are lost."""

    ranks: dict[int, Loss] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    """The name of the file that is missing or cut, for those of the ranks for which it is known."""
    holes: set[int] = field(default_factory=set)
    """The ranks that are known to have lost events from within a file. A bad line alone does not show that."""
    journal: Loss | None = None
    logs: list[int] = field(default_factory=list)
    from_log: set[int] = field(default_factory=set)
    """The ranks whose exception is known only from their log."""

    @property
    def has_gap(self) -> bool:
        return "gap" in self.ranks.values()

    def __bool__(self) -> bool:
        return bool(self.ranks or self.journal)


class Recording:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.ranks = [Rank(number) for number in range(manifest.nproc)]
        self.run = ev.RunStarted(0, tuple(range(manifest.nproc)), t=manifest.created)
        self.channels: dict[str, Channel] = {}
        self.sources: dict[str, str] = {}
        self.notices: list[tuple[int | None, str]] = []
        self.samples: list[ev.Sampled] = []
        self.checks = Checks()
        self.provenance = Provenance()
        self.annotations: list[ev.Noted] = []
        self.faults: list[ev.Faulted] = []
        """Of the launch, and of the cells since the last that trained or communicated without a finding."""
        self.memberships: dict[tuple[int, ...], tuple[int, ...]] = {}
        """One tuple for each set of members, which all the ranks' groups share."""
        self.highest_member: dict[int, float] = {}
        """The highest rank in each of those, by its id. It is infinite if the record is damaged."""
        self.gpu_numbers: dict[tuple[str, int], int] = {}
        self.call_keys: dict[Hashable, int] = {}
        self.kept_until = self.trimmed = 0.0
        """The times between which details have been forgotten."""
        self.dropped = 0
        """How many stretches the ranks' files have dropped. A live job has forgotten those by itself."""
        self.is_only_end = False
        """Whether what came before `trimmed` was not even counted."""
        self.trim_at = 0
        self.sample_spacing = SAMPLE_PERIOD if manifest.observed else 0.0
        self.version = 0
        """Rises with each event."""
        self.damaged: Counter[str] = Counter()
        """The number of records that could not be read, by file name."""
        self.unknown: Counter[str] = Counter()
        """The number of records of each type that only a later release knows."""
        self.timed_out: ev.TimedOut | None = None
        self.command_exit: ev.CommandExited | None = None
        self.order: ev.Order | None = None
        """The latest order of this run."""
        self.stopped_at = 0.0
        """When the run was interrupted or closed."""
        self.interrupted = False
        self.closed = False
        self.abandoned = False
        """Whether it counts as closed only because its launcher is not running here."""
        self.concluded: ev.Concluded | None = None
        self.damage = Damage()

    def clear(self) -> None:
        """Go back to before the first event, for a reader that has to start again."""
        version, clocks = self.version, [rank.clock for rank in self.ranks]
        vars(self).update(vars(Recording(self.manifest)), version=version + 1)
        for rank, clock in zip(self.ranks, clocks, strict=False):
            rank.clock = clock

    @property
    def unrecorded(self) -> set[int]:
        """The ranks that left no record, and about which nothing can be said."""
        # With a launcher, a rank may be yet to start, but not once the others have been through init_process_group.
        known = self.manifest.observed or (self.closed and any(rank.ops and rank.ops[0].end for rank in self.ranks))
        return {rank.number for rank in self.ranks if rank.started is None} if known else set()

    @property
    def unjoined(self) -> list[int]:
        """The ranks of a watched command that no process has taken."""
        return [rank.number for rank in self.ranks if self.run.is_command and not (rank.started or rank.exited)]

    @property
    def awaits_ranks(self) -> bool:
        """Whether no rank of a watched command has joined, so that not even their number is known."""
        return len(self.unjoined) == len(self.ranks) == 1

    @property
    def awaits_command(self) -> bool:
        """Whether a watched command still runs. It may yet fail, or start more ranks."""
        return self.run.is_command and not self.command_exit and not self.missed_goal

    @property
    def missed_goal(self) -> bool:
        """Whether the ranks finished on their way to a pause. They are then kept, for the user to inspect."""
        return self.order is not None and self.order.goal != "end" and all(rank.finished for rank in self.ranks)

    @property
    def is_restarting(self) -> bool:
        """Whether a rank has failed, and a watched command's launcher is going to start all of them again."""
        failed = any(self.has_ended(rank) and not rank.finished for rank in self.ranks)
        return failed and self.run.restarts and self.awaits_command and not self.closed

    @property
    def recorded(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.started] if self.manifest.observed else self.ranks

    def has_ended(self, rank: Rank) -> bool:
        """Whether the rank will issue nothing more in this run."""
        is_left_out = len(self.run.ranks) < len(self.ranks) and rank.number not in self.run.ranks
        return bool(rank.run.outcome or rank.exited) or is_left_out
