"""A recording in memory: the events, linked up into each rank's state and each channel's ops."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from distdebug.recording import events as ev
from distdebug.recording import phase_totals, signatures
from distdebug.recording.checks import CHECK_EVENTS, Checks
from distdebug.recording.decoding import Batch, Record
from distdebug.recording.folder import Loss, Manifest
from distdebug.recording.ops import Channel, Op
from distdebug.recording.provenance import Provenance
from distdebug.recording.ranks import Rank, RunState, Wait

SAMPLE_PERIOD = 5.0
"""Seconds between a rank's signs of life, where there is no launcher to watch it."""
_CALL_KEYS = itertools.count()


@dataclass
class Damage:
    """What a recording lacks. It is true if events are lost."""

    ranks: dict[int, Loss] = field(default_factory=dict)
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
        self._memberships: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._highest: dict[int, float] = {}
        """The highest rank in each of those, by its id. It is infinite if the record is damaged."""
        self._gpu_numbers: dict[tuple[str, int], int] = {}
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

    def apply(self, writer: int | None, event: ev.Event) -> None:
        """Take in the next event of a rank, or of the launcher if `writer` is None."""
        self.version += 1
        if writer is not None and not (self.interrupted or self.closed):  # nearly all events are these two
            if type(event) is ev.Issued:
                return self._issue(self.ranks[writer], event)
            if type(event) is ev.Completed:
                return self._complete(self.ranks[writer], event)
        if isinstance(event, ev.Notice):
            if (writer, event.replaces) in self.notices:
                self.notices.remove((writer, event.replaces))
            self.notices.append((writer, event.text))
        elif writer is None:
            self._apply_launcher(event)
        else:
            if isinstance(event, ev.Started) and self._is_replaced(self.ranks[writer], event):
                self._begin(replace(self.run, fresh=True, t=event.t))
            rank = self.ranks[writer]
            rank.latest_other = max(rank.latest_other, event.t)
            # What a rank does while it is being interrupted or closed is not part of the job.
            if not self._define(rank, event) and not (self.interrupted or self.closed):
                self._advance(rank, event)
        return None

    def take_ops(self, writer: int, batch: Batch) -> Iterator[Record]:
        """Apply the events of ops, and yield the rest in their turn. That is quicker than `apply` for each."""
        if self.interrupted or self.closed:
            yield from batch
            return
        rank, issue, complete = self.ranks[writer], self._issue, self._complete
        issued, completed = ev.Issued, ev.Completed
        self.version += len(batch)
        for event in batch:
            try:
                if type(event) is issued:
                    issue(rank, event)
                elif type(event) is completed:
                    complete(rank, event)
                else:
                    yield event
            except LookupError:
                yield None

    def _is_replaced(self, rank: Rank, started: ev.Started) -> bool:
        """Whether the ranks were started again, and the launcher's record of that is lost."""
        return bool(rank.ops and rank.started and rank.started.pid != started.pid and not self.manifest.observed)

    def _apply_launcher(self, event: ev.Event) -> None:
        self.provenance.add(event)
        match event:
            case ev.Noted():
                self.annotations.append(event)
            case ev.RunStarted():
                self._begin(event)
            case ev.Exited():
                self.ranks[event.rank].exited = event
                self.ranks[event.rank].phases.stop_running(event.t)
            case ev.StackSample():
                self.ranks[event.rank].run.sample = event
            case ev.InterruptFailed():
                self.ranks[event.rank].run.interrupt_failed = event
            case ev.Sampled():
                self.samples.append(event)
            case ev.TimedOut():
                self.timed_out = event
            case ev.Order():
                self.order = event
            case ev.Faulted():
                self.faults.append(event)
            case ev.CommandExited():
                self.command_exit = event
            case ev.Interrupted():
                self.interrupted, self.stopped_at = True, self.stopped_at or event.t
                for rank in self.ranks:
                    rank.run.interrupt_failed = None
                    rank.run.interrupted_at = rank.run.interrupted_at or event.stacks.get(rank.number, ())
                    rank.phases.end_all(event.t)
                    for op in rank.unfinished.values():
                        op.given_up = event.t
            case ev.Concluded():
                self.concluded = event
            case ev.Closed():
                self.closed, self.stopped_at = True, self.stopped_at or event.t

    def _begin(self, run: ev.RunStarted) -> None:
        has_worked = any(rank.run.ops or rank.run.steps for rank in self.ranks) and self.run.recipe
        if run.fresh or (has_worked and all(fault.run != self.run.run for fault in self.faults)):
            self.faults = [fault for fault in self.faults if fault.launched and not run.fresh]
        if run.fresh:
            self.ranks = [Rank(number) for number in range(len(run.ranks if run.is_command else self.ranks))]
            self.manifest.nproc = max(self.manifest.nproc, len(self.ranks))
            self.channels, self.samples, self.kept_until, self.trimmed = {}, [], 0.0, 0.0
        for rank in self.ranks:
            rank.run = RunState(first_change=len(rank.fsdp.changes), last_progress=run.t)
            if rank.started and rank.number in run.ranks:
                rank.phases.start_running(run.t)
            if self.interrupted:
                rank.unfinished.clear()
                rank.creations.clear()
        self.run = run
        self.notices, self.checks = [], Checks()
        self.timed_out = self.command_exit = self.order = self.concluded = None
        self.damage = Damage()
        self.stopped_at = 0.0
        self.interrupted = self.closed = self.abandoned = False

    def _define(self, rank: Rank, event: ev.Event) -> bool:
        """Take in an event that later ones build on, whatever becomes of the run."""
        match event:
            case ev.Started():
                rank.started = event
                if self.manifest.source in ("launcher", "record"):  # the others do not show what a rank did between ops
                    rank.phases.start_running(event.t)
            case ev.Source():
                self.sources[event.file] = event.text
            case ev.Imported() | ev.Configured() | ev.RecipeAdded():
                self.provenance.add(event)
            case ev.Site():
                rank.sites[event.id] = event.stack
            case ev.Group():
                event.members = members = self._memberships.setdefault(event.members, event.members)
                if id(members) not in self._highest:
                    self._highest[id(members)] = max(members) if min(members, default=-1) >= 0 else math.inf
                rank.groups[event.id] = event
            case ev.Mesh():
                _require_groups(rank, event.groups)
                if math.prod(event.shape) != len(event.ranks) or rank.number not in event.ranks:
                    raise LookupError("its ranks do not fit it")
                if not len(event.shape) == len(event.dimensions) == len(event.groups):
                    raise LookupError("its dimensions do not fit it")
                rank.meshes.append(event)
            case ev.Sharding():
                _require_groups(rank, (it.group for piece in event.pieces for it in piece.placements))
                rank.shardings[event.name] = event
                if event.called:
                    rank.run.shardings[event.name] = event
            case ev.Call():
                rank.calls[event.id] = event
            case ev.ThreadStarted():
                rank.threads[event.site] = event.nth
            case ev.Unit():
                rank.fsdp.units[event.id] = event
            case ev.Transition():
                rank.fsdp.add_transition(event)
            case ev.UnitAction():
                rank.fsdp.add_action(event)
            case ev.Placed():
                rank.placed = event
            case ev.Dropped():
                self._count_dropped(rank, event)
            case ev.TimeSpent():
                phase_totals.archive_dropped(rank.phases, event)
                self.dropped += 1
            case ev.RunBegan():
                pass
            case _:
                return False
        return True

    def _advance(self, rank: Rank, event: ev.Event) -> None:
        run = rank.run
        if hasattr(event, "site") and event.site not in rank.sites:
            raise LookupError("its site's record was lost")
        if isinstance(event, ev.StateRefused) and event.unit not in rank.fsdp.units:
            raise LookupError("its unit's record was lost")
        match event:
            case ev.Step():
                rank.phases.add(event, rank.sites[event.site])
                (run.folded_steps if event.folded else run.steps).append(event)
                run.last_progress = event.t
                self.checks.add(rank.number, rank.sites, event)
            case ev.Waiting():
                ops = [rank.unfinished[op] for op in event.ops if op in rank.unfinished]
                queued = (rank.unfinished[op] for op in event.queued if op in rank.unfinished)
                run.wait = Wait(ops, event.kind, event.since, {op.channel: op.seq for op in queued}, event.polls)
                for op in ops:
                    op.waited_since, op.held = event.since, event.kind == "held"
            case ev.RendezvousBegan():
                run.rendezvous, run.last_progress = event, event.t
                run.others.setdefault(type(event), []).append(event)
            case ev.RendezvousEnded():
                run.rendezvous = None
            case ev.StageRan():
                rank.phases.microbatches.append(event)
            case ev.Ended():
                rank.phases.end(event.kind, event.t)
            case ev.Lingered():
                rank.phases.lines.append((event.t, rank.sites[event.site]))
            case ev.Descheduled():
                rank.phases.descheduled.append(event)
            case ev.GpuMemory():
                rank.gpu_memory.append(event)
            case ev.Resumed():
                run.wait = None
            case ev.Moved():
                rank.moves.append(event)
            case ev.UsedGpus():
                rank.gpus = run.gpus = event
            case ev.Paused():
                run.paused = event
                rank.phases.stop_running(event.t)
            case ev.Unpaused():
                run.paused, rank.placed_before = None, rank.placed
                run.unpaused = run.last_progress = event.t
                rank.phases.start_running(event.t)
            case ev.StackSample():
                run.sample = event
            case ev.Stopped():
                rank.stopped = event
            case ev.Alive():
                self._add_sample(rank, event)
            case ev.Exiting():
                rank.exiting = event
            case ev.Finished() | ev.Failed() if event.run == self.run.run:
                run.outcome = event
                rank.phases.end_all(event.t)
            case _ if isinstance(event, CHECK_EVENTS):
                self.checks.add(rank.number, rank.sites, event)
            case _:
                run.others.setdefault(type(event), []).append(event)

    def _count_dropped(self, rank: Rank, event: ev.Dropped) -> None:
        for name, n in event.channels.items():
            channel = self._channel(name)
            channel.counts[rank.number] += n - channel.dropped.get(rank.number, 0)
            channel.dropped[rank.number] = n
        rank.forget_transitions(len(rank.fsdp.changes))
        rank.run.dropped_transitions += event.transitions
        rank.run.last_progress = max(rank.run.last_progress, event.t)
        for sites, n in event.ops:
            rank.run.dropped_ops[tuple(frame for site in sites for frame in rank.sites[site])] += n

    def _channel(self, name: str) -> Channel:
        return self.channels.get(name) or self.channels.setdefault(name, Channel())

    def _add_sample(self, rank: Rank, event: ev.Alive) -> None:
        """Merge a rank's own measurement into the sample of the period that it falls in."""
        rank.alive, start = event.t, event.t // SAMPLE_PERIOD * SAMPLE_PERIOD
        index = bisect_left(self.samples, start, key=lambda sample: sample.t)
        if index == len(self.samples) or self.samples[index].t >= start + SAMPLE_PERIOD:
            self.samples.insert(index, ev.Sampled({}, t=event.t))
        sample = self.samples[index]
        sample.ranks[rank.number] = (event.cpu, event.memory)
        readings = {gpu.index: gpu for gpu in sample.gpus}
        for gpu in event.gpus:
            number = self._gpu_number(rank, gpu.index)
            others = readings[number].processes if number in readings else {}
            readings[number] = replace(gpu, index=number, processes={**others, **gpu.processes})
        sample.gpus = tuple(readings[number] for number in sorted(readings))

    def _gpu_number(self, rank: Rank, index: int) -> int:
        """Each node counts its GPUs from 0. One whose number is taken by another node's gets the next after them."""
        key, taken = (rank.started.node if rank.started else "", index), self._gpu_numbers.values()
        return self._gpu_numbers.setdefault(key, max(taken) + 1 if index in taken else index)

    def _plan(self, rank: Rank, call: ev.Call) -> tuple[ev.Call, ev.Group, ev.Stack, Channel, int]:
        group, stack = rank.groups[call.group], rank.sites[call.site]
        if call.thread:  # its own stack does not say which of the user's lines started it
            stack = rank.sites[call.thread.site] + stack
        if self._highest[id(group.members)] >= len(self.ranks) and call.op not in signatures.CREATIONS:
            raise LookupError("its group's record is damaged")
        # The signatures of these depend on who issues them.
        own = rank.number if call.op in ("all_to_all", "init_process_group") else None
        arguments = (
            call.op,
            call.shapes,
            call.dtype,
            call.sizes,
            call.root,
            call.reduce,
            call.unit,
            call.role,
            call.communicator,
        )
        call_key = self.call_keys.setdefault((own, arguments, stack), next(_CALL_KEYS))
        plan = rank.plans[call.id] = (
            call,
            group,
            stack,
            self._channel(signatures.channel(call, rank.number)),
            call_key,
        )
        return plan

    def _issue(self, rank: Rank, event: ev.Issued) -> None:
        call, group, stack, channel, call_key = rank.plans.get(event.call) or self._plan(rank, rank.calls[event.call])
        op = Op(rank.number, call, group, stack, channel, event.seq, event.t, call_key, event.key, event.handling)
        channel.add(op)
        rank.unfinished[event.id] = op
        if call.op != "connect":  # it is part of the op that follows, unless the rank waits in it
            rank.ops.append(op)
            rank.run.ops.append(op)
        rank.run.last_progress = event.t
        if call.unit:
            rank.fsdp.add_call(call)
        elif call.op == "init_process_group":
            rank.creations.clear()
        elif call.op == "new_group":
            rank.creations.append(op)

    def _complete(self, rank: Rank, event: ev.Completed) -> None:
        op = rank.unfinished.pop(event.op, None)
        if op is None:
            return
        op.end, op.reached, op.waited_since = event.t, event.reached, event.since or op.waited_since
        if event.source is not None:
            op.channel = self._channel(signatures.transfer_channel(op.call, event.source, rank.number))
            op.channel.any_source = True
            op.seq = op.channel.counts[rank.number] + 1
            op.channel.add(op)


def _require_groups(rank: Rank, groups: Iterable[str]) -> None:
    if not rank.groups.keys() >= set(groups):
        raise LookupError("its group's record was lost")
