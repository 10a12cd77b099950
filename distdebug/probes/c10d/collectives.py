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
from distdebug.probes.c10d.arguments import LAYOUTS, Arguments, Layout, read_arguments
from distdebug.probes.c10d.backend import LiveGroup
from distdebug.probes.c10d.callers import Callers, Issuance
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.c10d.pending import PendingOp, PendingOps
from distdebug.probes.c10d.shared_signatures import SharedSignatures, Term, digest
from distdebug.probes.patches import uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.process.threads import Threads
from distdebug.probes.recorder import CallSite
from distdebug.probes.tensors import storage_id, tensors_in
from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.recording.issuers import purpose

BELOW_PROBE = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_MOST_CACHED_CALLS = 10_000  # shapes may differ at every step


class _Plan(NamedTuple):
    """What is the same each time a call is repeated."""

    call: ev.Call
    channel: str
    terms: list[Term]
    size: int | None
    """The bits of a transfer whose ends may differ in size."""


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
        for name, layout in LAYOUTS.items():
            if hasattr(torch.ops.c10d, name):
                kernel = self._kernel(getattr(torch.ops.c10d, name).default, layout)
                library.impl(name, kernel, "BackendSelect", with_keyset=True)

    @property
    def has_seen_any(self) -> bool:
        return bool(self._plans)

    def on_backward_end(self) -> None:
        self._pending.poll()

    def on_run_end(self) -> None:
        self._pending.poll()

    def _kernel(self, operator: Any, layout: Layout) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]
        at = names.index("process_group")

        def kernel(keyset: Any, *args: Any) -> Any:
            if self.recorder.thread.inspecting:
                raise RuntimeError("job.eval cannot issue collectives, which would pair with the job's own")
            op = group = None
            try:
                if self.recorder.in_rank and not keyset.has(DispatchKey.Meta):
                    handle = dist.ProcessGroup.unbox(args[at])
                    group = self._groups.find(handle) or self._groups.adopt(handle)
                if group is not None and group.replacement is not None:
                    args = (*args[:at], group.replacement.boxed(), *args[at + 1 :])
                if group is not None and not self.off:
                    op = self._begin(group, read_arguments(layout, args, names, group.event.members), args[layout.data])
            except Exception as error:
                self.turn_off(error)
            if op is None or group is None:
                return operator.redispatch(keyset & BELOW_PROBE, *args)
            try:
                if self.refuse is not None:
                    self.refuse(group, op.call)
                result = operator.redispatch(keyset & BELOW_PROBE, *args)
            except BaseException:
                self._pending.unblock(failed=True)
                raise
            try:
                self._pending.unblock(failed=False)
                self._follow(op, group, result, args[0])
            except Exception as error:
                self.turn_off(error)
            return result

        return uncompiled(kernel)

    def _begin(self, group: LiveGroup, arguments: Arguments, tensors: Any) -> PendingOp:
        backend = group.backend_for(arguments.device)
        arguments = backend.interpret(group, arguments)
        if self.recorder.interrupted.is_set() and group.batch is None:
            raise KeyboardInterrupt
        self._pending.poll()
        frames = self.recorder.frames(sys._getframe(1))
        site = self.recorder.site(frames)
        if self.recorder.saw_breakpoint:
            self._groups.suspend_timeouts(True)
        issuance = self._callers.of(site, frames)
        unit = "" if issuance.unit_at is None else self._callers.unit(issuance, frames)
        module = "" if issuance.module_at is None else self._callers.module(frames[issuance.module_at])
        microbatch = None
        if issuance.caller.issuer is ev.Issuer.PIPELINE:
            microbatch = next(filter(None, self.context.call(Probe.microbatch_in, tensors)), None)
        if issuance.request_at and (request := issuance.request(frames)):
            site, issuance = request.site, Issuance(request.caller)
        call, channel, terms, size = self._plan(site, group.event, arguments, issuance, unit, module, microbatch)
        if self._pauses.is_stepped and self._pauses.wanted("collective") and group.batch is None:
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
        handling = self.recorder.error(error, callers=True) if error and call.is_direct else None
        if size is not None and terms:
            self._signatures.post_size(terms[0][0], seq, size)
        key = "" if issuance.key_at is None else issuance.loop_key(frames)
        op, conflict = self._pending.begin(call, channel, seq, terms, key, handling)
        conflict = conflict and (size is None or not self._pending.fits(call, seq, terms, size))
        if conflict and group.batch is None:  # a batch cannot be abandoned halfway
            self._pending.hold(op)
        backend.before_issue(group, op)
        return op

    def _plan(
        self,
        site: CallSite,
        group: ev.Group,
        arguments: Arguments,
        issuance: Issuance,
        unit: str,
        module: str,
        microbatch: ev.Microbatch | None,
    ) -> _Plan:
        thread = self._thread.identity
        key = (site, group.id, arguments, unit, module, microbatch, thread)
        plan = self._plans.get(key)
        if plan is None:
            _, issuer, role, via = issuance.caller
            if unit and role is ev.Role.NONE and issuer in (ev.Issuer.USER, ev.Issuer.FSDP):
                issuer, role = ev.Issuer.FSDP, ev.Role.PARAMETERS if arguments.op == "all_gather" else ev.Role.GRADIENTS
            fields = {**arguments._asdict(), "issuer": issuer, "role": role, "via": via, "unit": unit}
            call = ev.Call(
                self.recorder.new_id(), site.id, group.id, module=module, microbatch=microbatch, thread=thread, **fields
            )
            self.recorder.write(call)
            channel = signatures.channel(call, self.recorder.rank)
            terms = signatures.signature(call, self.recorder.rank, group).items()
            if len(self._plans) >= _MOST_CACHED_CALLS:
                self._plans.clear()
            size = sum(signatures.bits(call)) if signatures.may_underfill(call, group) else None
            digests = [(digest((channel, name)), digest(value)) for name, value in terms]
            plan = self._plans[key] = _Plan(call, channel, digests, size)
        return plan

    def _follow(self, op: PendingOp, group: LiveGroup, result: Any, outputs: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else dist.Work.unbox(boxed)
        if work is not None and group.batch is None:
            self._pending.attach(op, work, *map(storage_id, tensors_in(outputs)))
        if work is not None and op.call.op == "recv" and op.call.peer is None:
            op.find_source = partial(self._source, op.call, group, work)
        else:
            group.backend_for(op.call.device).after_issue(group, op, work)

    def _source(self, call: ev.Call, group: LiveGroup, work: Any) -> int:
        source = group.event.members[work._source_rank()]
        group.counts[signatures.transfer_channel(call, source, self.recorder.rank)] += 1
        return source
