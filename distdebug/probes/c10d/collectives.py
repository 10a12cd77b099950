"""Sees every collective, send and recv, whoever issues it.

Patching torch.distributed's functions would miss DDP and DTensor, which call from C++. A Python kernel on
each `c10d::` operator sees them all.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import DispatchKey

from distdebug.probes.base import Context, Probe
from distdebug.probes.c10d.arguments import LAYOUTS, Arguments, Operator
from distdebug.probes.c10d.backend import Backend, LiveGroup
from distdebug.probes.c10d.callers import Callers, Issuance
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.c10d.pending import PendingOp, PendingOps
from distdebug.probes.c10d.shared_signatures import SharedSignatures, Term, digest
from distdebug.probes.patches import uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.process.threads import Threads
from distdebug.probes.tensors import storage_id, tensors_in
from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.recording.issuers import purpose

BELOW_PROBE = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_UNBOX_WORK = dist.Work.unbox
_MOST_CACHED_CALLS = 10_000  # shapes may differ at every step


class _Plan(NamedTuple):
    """What is the same each time a call is repeated."""

    call: ev.Call
    channel: str
    terms: list[Term]
    size: int | None
    """The bits of a transfer whose ends may differ in size."""
    backend: Backend
    may_block: bool


class Collectives(Probe):
    name = "collectives"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending = context.get(PendingOps)
        self._signatures = context.get(SharedSignatures)
        self._groups = context.get(Groups)
        self._pauses = context.get(Pauses)
        self._callers = context.get(Callers)
        self._thread = context.get(Threads).current
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self.refuse: Callable[[LiveGroup, ev.Call], None] | None = None
        """Lets a simulated backend raise where the real one would."""

    def install(self) -> None:
        library = torch.library.Library("c10d", "IMPL")
        self.patches.callback(library._destroy)
        for name in LAYOUTS:
            if hasattr(torch.ops.c10d, name):
                library.impl(name, self._kernel(Operator(name)), "BackendSelect", with_keyset=True)

    @property
    def has_seen_any(self) -> bool:
        return bool(self._plans)

    def on_backward_end(self) -> None:
        self._pending.poll()

    def on_run_end(self) -> None:
        self._pending.poll()

    def _kernel(self, operator: Operator) -> Callable[..., Any]:
        at, recorder, groups, pending = operator.group_at, self.recorder, self._groups, self._pending
        redispatch, unbox, meta = operator.overload._handle.redispatch_boxed, dist.ProcessGroup.unbox, DispatchKey.Meta

        def kernel(keyset: Any, *args: Any) -> Any:
            if recorder.thread.inspecting:
                raise RuntimeError("job.eval cannot issue collectives, which would pair with the job's own")
            op = group = None
            try:
                if recorder.in_rank and not keyset.has(meta):
                    handle = unbox(args[at])
                    group = groups.live.get(id(handle)) or groups.find(handle) or groups.adopt(handle)
                if group is not None and group.replacement is not None:
                    args = (*args[:at], group.replacement.boxed(), *args[at + 1 :])
                if group is not None and not self.off:
                    op, plan = self._begin(group, operator, args)
            except Exception as error:
                self.turn_off(error)
            if op is None or group is None:
                return redispatch(keyset & BELOW_PROBE, *args)
            try:
                if self.refuse is not None:
                    self.refuse(group, op.call)
                result = redispatch(keyset & BELOW_PROBE, *args)
            except BaseException:
                if plan.may_block:
                    pending.unblock(failed=True)
                pending.forget(op)
                raise
            try:
                if plan.may_block:
                    pending.unblock(failed=False)
                self._follow(op, group, plan.backend, result, args[0])
            except Exception as error:
                self.turn_off(error)
            return result

        return uncompiled(kernel)

    def _begin(self, group: LiveGroup, operator: Operator, args: tuple[Any, ...]) -> tuple[PendingOp, _Plan]:
        recorder, tensors, is_alone = self.recorder, args[operator.layout.data], group.batch is None
        if recorder.interrupted.is_set() and is_alone:
            raise KeyboardInterrupt
        if self._pending.channels:
            self._pending.poll()
        frames = recorder.frames(sys._getframe(1))
        site = recorder.site(frames)
        if recorder.saw_breakpoint:
            self._groups.suspend_timeouts(True)
        issuance = self._callers.of(site, frames)
        unit = "" if issuance.unit_at is None else self._callers.unit(issuance, frames)
        module = "" if issuance.module_at is None else self._callers.module(frames[issuance.module_at])
        microbatch = None
        if issuance.caller.issuer is ev.Issuer.PIPELINE:
            microbatch = next(filter(None, self.context.call(Probe.microbatch_in, tensors)), None)
        if issuance.request_at and (request := issuance.request(frames)):
            site, issuance = request.site, Issuance(request.caller)
        key = (operator.key(args), site.id, group.event.id, is_alone, unit, module, microbatch, self._thread.identity)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_CACHED_CALLS:
                self._plans.clear()
            arguments = operator.read(args, group.event.members)
            plan = self._plans[key] = self._plan(site.id, group, arguments, issuance, unit, module, microbatch)
        call, channel, terms, size, backend, may_block = plan
        if self._pauses.is_stepped and self._pauses.wanted("collective") and is_alone:
            why = purpose(call)
            self._pauses.reach(
                "collective", f"about to issue {call.op} #{group.counts[channel] + 1}{why and f' ({why})'}"
            )
        if call.op == "recv":
            if call.peer is None:
                group.any_source_tags.add(call.tag)
            if call.tag in group.any_source_tags:  # which send it pairs with is anyone's guess
                terms = []
        seq = group.counts[channel] = group.counts[channel] + 1
        self.context.call(Probe.on_op, call, tensors)
        error = sys.exc_info()[1]
        handling = recorder.error(error, callers=True) if error and call.is_direct else None
        if size is not None and terms:
            self._signatures.post_size(terms[0][0], seq, size)
        loop_key = "" if issuance.key_at is None else issuance.loop_key(frames)
        op, conflict = self._pending.begin(call, channel, seq, terms, loop_key, handling)
        conflict = conflict and (size is None or not self._pending.fits(call, seq, terms, size))
        if conflict and is_alone:  # a batch cannot be abandoned halfway
            self._pending.hold(op)
        if may_block:
            backend.before_issue(group, op)
        return op, plan

    def _plan(
        self,
        site: int,
        group: LiveGroup,
        arguments: Arguments,
        issuance: Issuance,
        unit: str,
        module: str,
        microbatch: ev.Microbatch | None,
    ) -> _Plan:
        backend, rank = group.backend_for(arguments.device), self.recorder.rank
        arguments = backend.interpret(group, arguments)
        _, issuer, role, via = issuance.caller
        if unit and role is ev.Role.NONE and issuer in (ev.Issuer.USER, ev.Issuer.FSDP):
            issuer, role = ev.Issuer.FSDP, ev.Role.PARAMETERS if arguments.op == "all_gather" else ev.Role.GRADIENTS
        fields = {**arguments._asdict(), "issuer": issuer, "role": role, "via": via, "unit": unit, "module": module}
        call = ev.Call(
            self.recorder.new_id(), site, group.event.id, microbatch=microbatch, thread=self._thread.identity, **fields
        )
        self.recorder.write(call)
        channel, terms = signatures.channel(call, rank), signatures.signature(call, rank, group.event).items()
        size = sum(signatures.bits(call)) if signatures.may_underfill(call, group.event) else None
        digests = [(digest((channel, name)), digest(value)) for name, value in terms]
        return _Plan(call, channel, digests, size, backend, backend.may_block(call))

    def _follow(self, op: PendingOp, group: LiveGroup, backend: Backend, result: Any, outputs: Any) -> None:
        boxed = result[-1] if type(result) is tuple else result
        work = None if boxed is None else _UNBOX_WORK(boxed)
        if work is not None and group.batch is None:
            self._pending.attach(op, work, *map(storage_id, tensors_in(outputs)))
        if work is not None and op.call.op == "recv" and op.call.peer is None:
            op.find_source = partial(self._source, op.call, group, work)
        else:
            backend.after_issue(group, op, work)

    def _source(self, call: ev.Call, group: LiveGroup, work: Any) -> int:
        source = group.event.members[work._source_rank()]
        group.counts[signatures.transfer_channel(call, source, self.recorder.rank)] += 1
        return source
