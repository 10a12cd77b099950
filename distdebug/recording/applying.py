"""Applies events to a `Recording`, one after another. Only the reader calls this."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from distdebug.recording import events as ev
from distdebug.recording import pairing, phase_totals
from distdebug.recording.checks import CHECK_EVENTS, Checks
from distdebug.recording.decoding import Batch, Record
from distdebug.recording.model import SAMPLE_PERIOD, Damage, Recording
from distdebug.recording.ranks import Rank, RunState, Wait


def apply(recording: Recording, writer: int | None, event: ev.Event) -> None:
    """Take in the next event of a rank, or of the launcher if `writer` is None."""
    recording.version += 1
    if writer is not None and not (recording.interrupted or recording.closed):  # nearly all events are these two
        if type(event) is ev.Issued:
            return pairing.issue(recording, recording.ranks[writer], event)
        if type(event) is ev.Completed:
            return pairing.complete(recording, recording.ranks[writer], event)
    if isinstance(event, ev.Notice):
        if (writer, event.replaces) in recording.notices:
            recording.notices.remove((writer, event.replaces))
        recording.notices.append((writer, event.text))
    elif writer is None:
        _apply_launcher(recording, event)
    else:
        if isinstance(event, ev.Started) and _is_replaced(recording, recording.ranks[writer], event):
            _begin(recording, replace(recording.run, fresh=True, t=event.t))
        rank = recording.ranks[writer]
        rank.latest_other = max(rank.latest_other, event.t)
        # What a rank does while it is being interrupted or closed is not part of the job.
        if not _define(recording, rank, event) and not (recording.interrupted or recording.closed):
            _advance(recording, rank, event)
    return None


def take_ops(recording: Recording, writer: int, batch: Batch) -> Iterator[Record]:
    """Apply the events of ops, and yield the rest in their turn. That is quicker than `apply` for each."""
    if recording.interrupted or recording.closed:
        yield from batch
        return
    rank, issue, complete = recording.ranks[writer], pairing.issue, pairing.complete
    issued, completed = ev.Issued, ev.Completed
    recording.version += len(batch)
    for event in batch:
        try:
            if type(event) is issued:
                issue(recording, rank, event)
            elif type(event) is completed:
                complete(recording, rank, event)
            else:
                yield event
        except LookupError:
            yield None


def _is_replaced(recording: Recording, rank: Rank, started: ev.Started) -> bool:
    """Whether the ranks were started again, and the launcher's record of that is lost."""
    return bool(rank.ops and rank.started and rank.started.pid != started.pid and not recording.manifest.observed)


def _apply_launcher(recording: Recording, event: ev.Event) -> None:
    recording.provenance.add(event)
    match event:
        case ev.Noted():
            recording.annotations.append(event)
        case ev.RunStarted():
            _begin(recording, event)
        case ev.Exited():
            recording.ranks[event.rank].exited = event
            recording.ranks[event.rank].phases.stop_running(event.t)
        case ev.StackSample():
            recording.ranks[event.rank].run.sample = event
        case ev.InterruptFailed():
            recording.ranks[event.rank].run.interrupt_failed = event
        case ev.Sampled():
            recording.samples.append(event)
        case ev.TimedOut():
            recording.timed_out = event
        case ev.Order():
            recording.order = event
        case ev.Faulted():
            recording.faults.append(event)
        case ev.CommandExited():
            recording.command_exit = event
        case ev.Interrupted():
            recording.interrupted, recording.stopped_at = True, recording.stopped_at or event.t
            for rank in recording.ranks:
                rank.run.interrupt_failed = None
                rank.run.interrupted_at = rank.run.interrupted_at or event.stacks.get(rank.number, ())
                rank.phases.end_all(event.t)
                for op in rank.unfinished.values():
                    op.given_up = event.t
        case ev.Concluded():
            recording.concluded = event
        case ev.Closed():
            recording.closed, recording.stopped_at = True, recording.stopped_at or event.t


def _begin(recording: Recording, run: ev.RunStarted) -> None:
    has_worked = any(rank.run.ops or rank.run.steps for rank in recording.ranks) and recording.run.recipe
    if run.fresh or (has_worked and all(fault.run != recording.run.run for fault in recording.faults)):
        recording.faults = [fault for fault in recording.faults if fault.launched and not run.fresh]
    if run.fresh:
        recording.ranks = [Rank(number) for number in range(len(run.ranks if run.is_command else recording.ranks))]
        recording.manifest.nproc = max(recording.manifest.nproc, len(recording.ranks))
        recording.channels, recording.samples, recording.kept_until, recording.trimmed = {}, [], 0.0, 0.0
    for rank in recording.ranks:
        rank.run = RunState(first_change=len(rank.fsdp.changes), last_progress=run.t)
        if rank.started and rank.number in run.ranks:
            rank.phases.start_running(run.t)
        if recording.interrupted:
            rank.unfinished.clear()
            rank.creations.clear()
    recording.run = run
    recording.notices, recording.checks = [], Checks()
    recording.timed_out = recording.command_exit = recording.order = recording.concluded = None
    recording.damage = Damage()
    recording.stopped_at = 0.0
    recording.interrupted = recording.closed = recording.abandoned = False


def _define(recording: Recording, rank: Rank, event: ev.Event) -> bool:
    """Take in an event that later ones build on, whatever becomes of the run."""
    match event:
        case ev.Transition():  # the most frequent come first
            rank.fsdp.add_transition(event)
        case ev.UnitAction():
            rank.fsdp.add_action(event)
        case ev.Started():
            rank.started = event
            if recording.manifest.source in (
                "launcher",
                "record",
            ):  # the others do not show what a rank did between ops
                rank.phases.start_running(event.t)
        case ev.Source():
            recording.sources[event.file] = event.text
        case ev.Imported() | ev.Configured() | ev.RecipeAdded():
            recording.provenance.add(event)
        case ev.Site():
            rank.sites[event.id] = event.stack
        case ev.Group():
            event.members = members = recording.memberships.setdefault(event.members, event.members)
            if id(members) not in recording.highest_member:
                recording.highest_member[id(members)] = max(members) if min(members, default=-1) >= 0 else math.inf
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
        case ev.Placed():
            rank.placed = event
        case ev.Dropped():
            pairing.count_dropped(recording, rank, event)
        case ev.TimeSpent():
            phase_totals.archive_dropped(rank.phases, event)
            recording.dropped += 1
        case ev.RunBegan():
            pass
        case _:
            return False
    return True


def _advance(recording: Recording, rank: Rank, event: ev.Event) -> None:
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
            recording.checks.add(rank.number, rank.sites, event)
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
            _add_sample(recording, rank, event)
        case ev.Exiting():
            rank.exiting = event
        case ev.Finished() | ev.Failed() if event.run == recording.run.run:
            run.outcome = event
            rank.phases.end_all(event.t)
        case _ if isinstance(event, CHECK_EVENTS):
            recording.checks.add(rank.number, rank.sites, event)
        case _:
            run.others.setdefault(type(event), []).append(event)


def _add_sample(recording: Recording, rank: Rank, event: ev.Alive) -> None:
    """Merge a rank's own measurement into the sample of the period that it falls in."""
    rank.alive, start = event.t, event.t // SAMPLE_PERIOD * SAMPLE_PERIOD
    index = bisect_left(recording.samples, start, key=lambda sample: sample.t)
    if index == len(recording.samples) or recording.samples[index].t >= start + SAMPLE_PERIOD:
        recording.samples.insert(index, ev.Sampled({}, t=event.t))
    sample = recording.samples[index]
    sample.ranks[rank.number] = (event.cpu, event.memory)
    readings = {gpu.index: gpu for gpu in sample.gpus}
    for gpu in event.gpus:
        number = _gpu_number(recording, rank, gpu.index)
        others = readings[number].processes if number in readings else {}
        readings[number] = replace(gpu, index=number, processes={**others, **gpu.processes})
    sample.gpus = tuple(readings[number] for number in sorted(readings))


def _gpu_number(recording: Recording, rank: Rank, index: int) -> int:
    """Each node counts its GPUs from 0. One whose number is taken by another node's gets the next after them."""
    key, taken = (rank.started.node if rank.started else "", index), recording.gpu_numbers.values()
    return recording.gpu_numbers.setdefault(key, max(taken) + 1 if index in taken else index)


def _require_groups(rank: Rank, groups: Iterable[str]) -> None:
    if not rank.groups.keys() >= set(groups):
        raise LookupError("its group's record was lost")
