"""Sees every collective, send and recv, whoever issues it.

Patching torch.distributed's functions would miss DDP and DTensor, which call from C++. A Python kernel on
each `c10d::` operator sees them all.
"""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import DispatchKey

from distdebug.probes.arguments import LAYOUTS, Details, Layout, describe, tensor_text, tensors_in
from distdebug.probes.board import Claim, digest
from distdebug.probes.flights import Flight, Flights
from distdebug.probes.frames import variables
from distdebug.probes.groups import Groups, LiveGroup
from distdebug.probes.models import Models
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.purposes import Origin, origin_of
from distdebug.probes.readings import is_capturing
from distdebug.probes.recorder import CallSite, Recorder
from distdebug.recording import events as ev
from distdebug.recording import signatures
from distdebug.text.words import unit_name

BELOW_PROBE = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_MOST_CACHED_CALLS = 10_000  # shapes may differ at every step


class _Plan(NamedTuple):
    call: ev.Call
    channel: str
    claims: list[Claim]


class Collectives:
    def __init__(self, recorder: Recorder, flights: Flights, groups: Groups, models: Models, pauses: Pauses) -> None:
        self._recorder = recorder
        self._flights = flights
        self._groups = groups
        self._models = models
        self._pauses = pauses
        self._origins: dict[CallSite, Origin] = {}
        self._plans: dict[tuple[CallSite, str, Details, str], _Plan] = {}
        self._unread: set[str] = set()
        self.issued: Counter[str] = Counter()
        """By purpose."""
        self.on_reduce: Callable[[ev.Call, Any], None] | None = None
        """Given what goes into each reduction, before other ranks' values are mixed in."""
        self.refuse: Callable[[LiveGroup, ev.Call], None] | None = None
        """Lets a simulated backend raise where the real one would."""

    def install(self, patches: Patches) -> None:
        library = torch.library.Library("c10d", "IMPL")
        patches.callback(library._destroy)
        for name, layout in LAYOUTS.items():
            kernel = self._kernel(getattr(torch.ops.c10d, name).default, layout)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        # These reach a backend without passing through an operator.
        for name in ("_start_coalescing", "_end_coalescing"):
            patches.wrap(dist.ProcessGroup, name, self._on_carrier)

    def _on_carrier(self, original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        group = self._groups.live.get(id(handle))
        return original(group.carrier if group else handle, *args, **kwargs)

    def _kernel(self, operator: Any, layout: Layout) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]
        at = names.index("process_group")

        def kernel(keyset: Any, *args: Any) -> Any:
            group = self._groups.live.get(id(dist.ProcessGroup.unbox(args[at])))
            if group is None or not self._recorder.in_rank or keyset.has(DispatchKey.Meta):
                return operator.redispatch(keyset & BELOW_PROBE, *args)
            if self._recorder.thread.inspecting:
                raise RuntimeError("job.eval cannot issue collectives, which would pair with the job's own")
            try:
                details = describe(layout, args, dict(zip(names, args, strict=False)), group.event.members)
            except (AttributeError, KeyError, TypeError) as error:  # another version's operator
                details = self._unreadable(layout, error)
            on_host = group.on_host or details.device == "cpu"
            if not on_host:
                details = details._replace(tag=0)  # NCCL ignores tags
            self._flights.sweep(devices=not on_host and not is_capturing())
            flight = self._begin(group, details, self._recorder.frames(sys._getframe()))
            flight.on_host = on_host
            if details.reduce and self.on_reduce is not None:
                self._recorder.harmless(self.on_reduce, flight.call, args[layout.data])
            if group.stand_in is not None:
                args = (*args[:at], group.stand_in.boxed(), *args[at + 1 :])
            # Issuing can block: NCCL connects on first use, and monitored_barrier runs to its timeout.
            with self._flights.blocked([flight], "soft" if flight.on_host else "blocked"):
                if self.refuse is not None:
                    self.refuse(group, flight.call)
                result = operator.redispatch(keyset & BELOW_PROBE, *args)
            self._follow(flight, group, result, args[0])
            return result

        return uncompiled(kernel)

    def _unreadable(self, layout: Layout, error: Exception) -> Details:
        if layout.op not in self._unread:
            self._unread.add(layout.op)
            self._recorder.write(ev.Notice(f"The arguments of {layout.op} cannot be read in this torch: {error}"))
        return Details(layout.op, "cpu")

    def _begin(self, group: LiveGroup, details: Details, frames: list[FrameType]) -> Flight:
        site = self._recorder.site(frames)
        if self._recorder.saw_breakpoint:
            self._groups.wait_for_ever(True)
        origin = self._origins.get(site)
        if origin is None:
            origin = self._origins[site] = origin_of(frames, self._recorder.files)
        if origin.ddp_at is not None:
            self._record_model(variables(frames[origin.ddp_at])["self"], site, group)
        module = origin.unit(frames)
        unit = "" if module is None else unit_name(self._models.place_of(module)[1])
        call, channel, claims = self._plan(site, group.event, details, origin.purpose, unit)
        if self._pauses.wanted("collective"):
            purpose = f" ({call.purpose})" if call.purpose else ""
            self._pauses.reach("collective", f"about to issue {call.op} #{group.counts[channel] + 1}{purpose}")
        if call.op == "recv":
            if call.peer is None:
                group.any_source_tags.add(call.tag)
            if call.tag in group.any_source_tags:  # which send it pairs with is anyone's guess
                claims = []
        group.counts[channel] += 1
        self.issued[origin.purpose] += 1
        error = sys.exc_info()[1]
        handling = self._recorder.error(error, callers=True) if error and not origin.purpose else None
        return self._flights.begin(call, group.counts[channel], claims, origin.key(frames), handling)

    def _plan(self, site: CallSite, group: ev.Group, details: Details, purpose: str, unit: str) -> _Plan:
        key = (site, group.id, details, unit)
        plan = self._plans.get(key)
        if plan is None:
            if unit and purpose in ("", "FSDP", "FSDP prefetch"):
                purpose = f"{purpose or 'FSDP'} {details.op.replace('_', '-')} of {unit}"
            rank, fields = self._recorder.rank, details._asdict()
            call = ev.Call(self._recorder.new_id(), site.id, group.id, purpose=purpose, unit=unit, **fields)
            self._recorder.write(call)
            channel = signatures.channel(call, rank)
            terms = signatures.signature(call, rank, group).items()
            if len(self._plans) >= _MOST_CACHED_CALLS:
                self._plans.clear()
            claims = [(digest((channel, term)), digest(value)) for term, value in terms]
            plan = self._plans[key] = _Plan(call, channel, claims)
        return plan

    def _record_model(self, ddp: Any, site: CallSite, group: LiveGroup) -> None:
        if ddp in self._models.ddps:
            return
        self._models.ddps[ddp] = True
        trained = [(name, p) for name, p in ddp.module.named_parameters() if p.requires_grad]
        named = (*trained, *ddp.module.named_buffers())
        tensors = {name: tensor_text(t) for name, t in named if name not in ddp.parameters_to_ignore}
        self._recorder.write(ev.Model(site.id, group.event.id, tensors))

    def _follow(self, flight: Flight, group: LiveGroup, result: Any, outputs: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else dist.Work.unbox(boxed)
        if work is None:
            if flight.on_host or is_capturing():
                self._flights.complete(flight)
            else:  # NCCL runs a synchronous op on the current stream, and returns no Work
                marker = torch.cuda.Event()
                marker.record(torch.cuda.current_stream(flight.call.device))
                flight.is_complete = marker.query
            return
        if not flight.on_host and is_capturing():  # nothing runs until the graph is replayed
            self._flights.complete(flight)
            return
        flight.handles.append(work)
        flight.outputs = tuple(storage_of(tensor) for tensor in tensors_in(outputs))
        if flight.call.op == "recv" and flight.call.peer is None:
            flight.find_source = lambda: self._source(flight.call, group, work)
        else:
            flight.is_complete = work.is_completed

    def _source(self, call: ev.Call, group: LiveGroup, work: Any) -> int:
        source = group.event.members[work._source_rank()]
        group.counts[signatures.transfer_channel(call, source, self._recorder.rank)] += 1
        return source


def storage_of(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
