"""NCCL queues its ops on CUDA streams, so the host runs ahead of them."""

import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from distdebug.probes.backends import host_waits
from distdebug.probes.backends.streams import Launch, Streams
from distdebug.probes.base import Context, Observation
from distdebug.probes.c10d.arguments import Arguments
from distdebug.probes.c10d.backend import Backend, LiveGroup
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.c10d.pending import Block, PendingOp
from distdebug.probes.tensors import is_capturing
from distdebug.recording import events as ev
from distdebug.recording.signatures import TRANSFERS

_ABORT_SECONDS = 10
_UNREDUCED_STEP = (
    "On rank {rank}, an optimizer step was queued behind the {op} that was aborted. The GPU then ran that step, "
    "perhaps on gradients that were not reduced: load a checkpoint, or broadcast the weights and the optimizer's "
    "state from another rank. job.compare shows what differs."
)


class Nccl(Backend):
    name = "nccl"
    class_name = "ProcessGroupNCCL"
    has_watchdog = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups = context.get(Groups)
        self._streams = Streams(self.pending)
        self._devices: dict[str, dict[str, int]] = {}
        """The GPUs that each group has used, numbered in order."""
        self._connected: set[Hashable] = set()
        self._last_step = self._last_backward = 0
        """The ids of the latest ops before the latest optimizer step, and before the end of the latest backward."""
        self._current_stream: Any = None
        """The main thread's, which no other thread can ask torch for. None is the default stream, whose id is 0."""
        self._finishing = False
        self._notes: list[str] = []

    def install(self) -> None:
        if hasattr(dist, self.class_name):
            self.observe(dist.ProcessGroup, "_start_coalescing", self._start_batch)
            self.observe(dist.ProcessGroup, "_end_coalescing", self._end_batch)
            self.observe(dist.ProcessGroup, "split_group", self._split)
            self.observe(dist.ProcessGroup, "shutdown", self._shutdown)
            self.observe(torch.storage._StorageBase, "cpu", self._copy_storage)
            self.observe(torch.cuda, "set_stream", self._set_stream)
            self.observe(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
            self.observe(torch.cuda.CUDAGraph, "capture_end", self._end_capture)

    def _own(self, handle: Any) -> LiveGroup | None:
        group = self._groups.find(handle)
        return group if group and self in group.backends.values() else None

    # Starting communicators

    def connects_on_creation(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("device_id") is not None

    def before_creation(self, arguments: dict[str, Any]) -> None:
        if self.connects_on_creation(arguments):
            self._meet(arguments["store"], "init", arguments["group_size"])

    def _meet(self, store: Any, name: object, count: int) -> None:
        """Wait until `count` ranks are here. NCCL would wait for them too, but no interrupt could free it then."""
        arrived = store.add(f"distdebug {name}", 1) if self.context.settings.launched else count
        while arrived < count:
            if self.recorder.interrupted.wait(0.005):
                raise KeyboardInterrupt
            arrived = store.add(f"distdebug {name}", 0)

    def _is_lazy(self, group: LiveGroup, communicator: Hashable) -> bool:
        """Whether this is the first use of a communicator that starts on first use."""
        first = communicator not in self._connected and not group.handle.bound_device_id
        self._connected.add(communicator)
        return first

    def _split(self, handle: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if group := self._own(handle):
            op = self._groups.begin(group, "split_group")
            self.pending.block([op], "blocked")
            self._meet(group.current.get_group_store(), (op.channel, group.counts[op.channel]), handle.size())
            yield from self._until_return(op)

    def _shutdown(self, handle: Any) -> Observation:
        if group := self._own(handle):
            op = self._groups.begin(group, "destroy_process_group")
            self.pending.block([op], "blocked")
            with self._streams.closing_communicators():
                yield from self._until_return(op)

    def _until_return(self, op: PendingOp) -> Observation:
        _, error = yield None
        since = self.pending.unblock(failed=error is not None)
        self.pending.complete(op, since)

    # Issuing ops

    def interpret(self, group: LiveGroup, arguments: Arguments) -> Arguments:
        if arguments.op == "barrier":  # it picks its own GPU
            return arguments
        if arguments.op in TRANSFERS:  # NCCL ignores tags
            return arguments._replace(tag=0, communicator=int(group.batch is None and not group.handle.bound_device_id))
        devices = self._devices.setdefault(group.event.id, {})
        number = devices.setdefault(arguments.device, len(devices))
        return arguments._replace(communicator=number) if number else arguments

    def before_issue(self, group: LiveGroup, op: PendingOp) -> None:
        # Issuing can block, since NCCL connects to each peer on first use. Within a batch, an op is only noted.
        self.pending.block([op], "blocked" if group.batch is None else "soft")
        if is_capturing():  # nothing runs until the graph is replayed
            return
        if group.batch:
            self._streams.add(self._streams.launches[group.batch[0]], op)
        else:
            alone = op.call.op in TRANSFERS and group.batch is None
            pair = tuple(sorted((self.recorder.rank, op.call.peer or 0))) if alone else ()
            if self._is_lazy(group, (group.event.id, pair)):
                if not pair:  # for members that begin with a batch
                    self._groups.announce_connection(group)
                self._meet(
                    group.current.get_group_store(), (group.event.id, pair), len(set(pair)) or group.handle.size()
                )
            self._streams.add(self._streams.begin(op, (group.event.id, pair)), op)
        if group.batch is not None:
            group.batch.append(op)

    def after_issue(self, group: LiveGroup, op: PendingOp, work: Any) -> None:
        if op.on_host or (op.call.op == "barrier" and work is None):
            self.pending.complete(op)
        elif group.batch is None:
            self._streams.follow(self._streams.launches[op], work)

    def _start_batch(self, handle: Any, *_args: Any, **_kwargs: Any) -> Observation:
        group = self._own(handle)
        if group and self._is_lazy(group, (group.event.id, ())):  # a group's first batch needs all its members
            op = self._groups.begin(group, "connect")
            self.pending.block([op], "blocked")
            self._meet(group.current.get_group_store(), (group.event.id, ()), handle.size())
            self.pending.complete(op, self.pending.unblock(failed=False))
        _, error = yield None
        if group and error is None:
            group.batch = []

    def _end_batch(self, handle: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if not (group := self._own(handle)):
            return
        if ops := group.batch:
            self.pending.block(ops, "blocked")
            work, error = yield None
            self.pending.unblock(failed=error is not None)
            if error is not None:  # torch goes on counting the batch as open
                return
            for op in ops if work is not None else ():
                self.pending.attach(op, work)
            self._streams.follow(self._streams.launches[ops[0]], work)
        group.batch = None

    def _begin_capture(self, *_args: Any, **_kwargs: Any) -> Observation:
        with self.pending.lock:  # which a thread that is querying events holds
            self._streams.captures += 1
        _, error = yield None
        self._streams.captures -= error is not None

    def _end_capture(self, *_: Any) -> Observation:
        yield None
        self._streams.captures = max(self._streams.captures - 1, 0)

    # Waiting

    def _launches(self, ops: list[PendingOp]) -> list[Launch]:
        found = dict.fromkeys(filter(None, map(self._streams.launches.get, ops)))
        return [] if self._streams.captures else [launch for launch in found if launch.work is not None]

    def before_wait(self, ops: list[PendingOp]) -> None:
        for launch in self._launches(ops):
            launch.gate = self._streams.mark(launch.ops[0].call.device)

    def after_wait(self, ops: list[PendingOp]) -> None:
        for launch in self._launches(ops):
            self._streams.waited(launch)

    def on_backward_end(self) -> None:
        self._last_backward = self.pending.latest

    def on_optimizer_start(self, optimizer: Any) -> None:
        self._last_step = self.pending.latest

    def device_wait(self, frame: FrameType, block: Block | None) -> Block | None:
        if not self._streams.launches or self._streams.captures or self._streams.fault:
            return None
        running, blocking, queued = self._streams.survey()
        # DDP makes the stream wait in C++: for gradients as the backward ends, and for its other ops at once.
        blocking += [it for it in running if it not in blocking and self._is_awaited_natively(it.ops[0])]
        awaited, kind = block.ops if block else [], block.kind if block else "blocked"
        if self._finishing or any(op.call.op == "destroy_process_group" for op in awaited):
            launches = running
        elif block:
            launches = (
                blocking
                if any(not op.on_host and (op.is_complete or op.call.op == "barrier") for op in awaited)
                else []
            )
        elif running:
            scope = host_waits.waits_for(frame)
            certain = running if scope == "device" else self._on_stream(blocking, frame) if scope else []
            launches, kind = certain or blocking, "blocked" if certain else "device"
        else:
            return None
        ops = list(dict.fromkeys([*(op for launch in launches for op in launch.ops), *awaited]))
        # While its host is still connecting, an op's peers wait for that host and not for its stream.
        stalled = (op for it in queued for op in it.ops if it.is_issued or op.call.op == "barrier")
        firsts = {op.channel: op.id for op in reversed(list(stalled))}
        return Block(ops, kind, block.since if block else 0.0, tuple(sorted(firsts.values()))) if ops else None

    def _on_stream(self, launches: list[Launch], frame: FrameType) -> list[Launch]:
        """Return those that hold up the stream which a frame waits for. torch's wrappers join their streams to it."""
        own = frame.f_locals.get("self") if frame.f_code.co_name == "synchronize" else None
        stream = own if isinstance(own, torch.cuda.Stream) else self._current_stream
        return [
            it
            for it in launches
            if not it.ops[0].call.is_direct
            or (it.stream and it.stream.stream_id == (stream.stream_id if stream else 0))
        ]

    def _copy_storage(self, storage: Any) -> Observation:
        """torch.save's copy holds the GIL while it waits for the stream, so nothing could notice that wait."""
        if storage.is_cuda and self._streams.launches:
            with suppress(RuntimeError):
                torch.cuda.current_stream(storage.device).synchronize()
        yield None

    def _set_stream(self, stream: Any) -> Observation:
        if threading.current_thread() is threading.main_thread():
            self._current_stream = stream
        yield None

    def _is_awaited_natively(self, op: PendingOp) -> bool:
        native = op.call.issuer in (ev.Issuer.DDP, ev.Issuer.JOIN)
        return native and (not op.call.is_ddp_reduction or op.id <= self._last_backward)

    def finish(self) -> None:
        self._finishing, delay = True, 0.0001
        try:
            while not (self.off or self._streams.fault) and any(it.is_issued for it in self._unfinished()):
                time.sleep(delay := min(2 * delay, 0.02))
        finally:
            self._finishing = False
        if self._streams.fault:
            raise self._streams.fault

    def _unfinished(self) -> list[Launch]:
        self.pending.poll()
        return self._streams.unfinished()

    # Recovering

    def free_waits(self, backends: list[Any]) -> None:
        if (aborted := self._unfinished()) and aborted[0].ops[0].id <= self._last_step:
            self._notes = [_UNREDUCED_STEP.format(rank=self.recorder.rank, op=aborted[0].ops[0].call.op)]
        # Aborting one communicator waits for the GPU, which may be stuck in another's op.
        threads = [threading.Thread(target=_abort, args=(backend,), daemon=True) for backend in backends]
        deadline = time.monotonic() + _ABORT_SECONDS
        with self._streams.closing_communicators():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def reconnect(self, group: LiveGroup, old: Any, store: Any) -> Any:
        if group.batch is not None:
            raise RuntimeError("the rank was stopped inside a batch of ops, which NCCL cannot abandon")
        options = dist.ProcessGroupNCCL.Options(old.options.is_high_priority_stream)
        options.global_ranks_in_group, options.group_name = old.options.global_ranks_in_group, group.handle.group_name
        backend = dist.ProcessGroupNCCL(store, old.rank(), old.size(), options)
        if device := group.handle.bound_device_id:  # later groups are split from it
            backend.bound_device_id = device
            backend.eager_connect_single_device(device)
        return backend

    def on_recovery(self) -> list[str]:
        notes, self._notes, self._last_step = self._notes, [], 0
        return notes


def _abort(backend: Any) -> None:
    with suppress(RuntimeError):
        backend.abort()
