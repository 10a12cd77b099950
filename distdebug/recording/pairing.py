"""Makes ops from their events, and puts each in the channel where it pairs with its peers'."""

import itertools

from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.recording.model import Recording
from distdebug.recording.ops import Channel, Op
from distdebug.recording.ranks import Rank

_CALL_KEYS = itertools.count()


def issue(recording: Recording, rank: Rank, event: ev.Issued) -> None:
    call, group, stack, channel, call_key = rank.plans.get(event.call) or _plan(recording, rank, rank.calls[event.call])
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


def complete(recording: Recording, rank: Rank, event: ev.Completed) -> None:
    op = rank.unfinished.pop(event.op, None)
    if op is None:
        return
    op.end, op.reached, op.waited_since = event.t, event.reached, event.since or op.waited_since
    if event.source is not None:
        op.channel = _channel(recording, signatures.transfer_channel(op.call, event.source, rank.number))
        op.channel.any_source = True
        op.seq = op.channel.counts[rank.number] + 1
        op.channel.add(op)


def count_dropped(recording: Recording, rank: Rank, event: ev.Dropped) -> None:
    for name, n in event.channels.items():
        channel = _channel(recording, name)
        channel.counts[rank.number] += n - channel.dropped.get(rank.number, 0)
        channel.dropped[rank.number] = n
    rank.forget_transitions(len(rank.fsdp.changes))
    rank.run.dropped_transitions += event.transitions
    rank.run.last_progress = max(rank.run.last_progress, event.t)
    for sites, n in event.ops:
        rank.run.dropped_ops[tuple(frame for site in sites for frame in rank.sites[site])] += n
    for unit, n in event.forwards.items():
        rank.run.dropped_forwards[rank.fsdp.units[unit].path] += n


def _plan(recording: Recording, rank: Rank, call: ev.Call) -> tuple[ev.Call, ev.Group, ev.Stack, Channel, int]:
    group, stack = rank.groups[call.group], rank.sites[call.site]
    if call.thread:  # its own stack does not say which of the user's lines started it
        stack = rank.sites[call.thread.site] + stack
    if recording.highest_member[id(group.members)] >= len(recording.ranks) and call.op not in signatures.CREATIONS:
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
    call_key = recording.call_keys.setdefault((own, arguments, stack), next(_CALL_KEYS))
    plan = rank.plans[call.id] = (
        call,
        group,
        stack,
        _channel(recording, signatures.channel(call, rank.number)),
        call_key,
    )
    return plan


def _channel(recording: Recording, name: str) -> Channel:
    return recording.channels.get(name) or recording.channels.setdefault(name, Channel())
