"""Notices when the rank stops for an op, and says how sure it is that nothing else can run."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from distdebug.probes.collectives import BELOW_PROBE, storage_of
from distdebug.probes.flights import Block, Flight, Flights
from distdebug.probes.frames import other_threads, outwards
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev

# DDP waits in C++, below a frame in one of these files.
_DDP_WAITS = ("torch/autograd/graph.py", "torch/nn/parallel/distributed.py", "torch/distributed/utils.py")
_ISSUING_NAMES = frozenset({"dist", "distributed", "isend", "irecv", "all_reduce", "broadcast", "barrier"})
_ASLEEP_CPU = 0.002


class Waits:
    def __init__(self, recorder: Recorder, flights: Flights) -> None:
        self._recorder = recorder
        self._flights = flights
        self._main = threading.main_thread().ident or 0
        self._position: object = None
        self._still_since = 0.0
        self._cpu = 0.0
        self._reported: tuple[tuple[int, ...], ev.WaitKind] | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(dist.Work, "wait", self._wait)
        patches.wrap(dist.Work, "get_future", self._get_future)
        patches.wrap(torch._C.Future, "wait", self._wait)
        library = torch.library.Library("_c10d_functional", "IMPL")
        patches.callback(library._destroy)
        library.impl("wait_tensor", uncompiled(self._wait_tensor), "BackendSelect", with_keyset=True)

    def _wait(self, original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        timeout = args[0] if args else kwargs.get("timeout")
        timed = timeout is not None and timeout != timedelta(0)
        return self._await(self._flights.find(handle), timed, lambda: original(handle, *args, **kwargs))

    def _get_future(self, original: Callable[..., Any], work: Any) -> Any:
        future = original(work)
        for flight in self._flights.find(work):
            flight.handles.append(future)
        return future

    def _wait_tensor(self, keyset: Any, tensor: Any) -> Any:
        storage = storage_of(tensor)
        flights = [flight for flight in list(self._flights.pending.values()) if storage in flight.outputs]
        operator = torch.ops._c10d_functional.wait_tensor.default
        return self._await(flights, False, lambda: operator.redispatch(keyset & BELOW_PROBE, tensor))

    def _await(self, flights: list[Flight], timed: bool, wait: Callable[[], Any]) -> Any:
        if not flights or not self._recorder.active:
            return wait()
        since = time.time()
        with self._flights.blocked(flights, "soft" if timed else "blocked"):
            result = wait()
        for flight in flights:
            if flight.on_host or flight.call.op == "barrier" or flight.find_source:
                self._flights.complete(flight, since)
        return result

    def look(self) -> None:
        """Called several times a second. A wait is recorded once it has lasted from one look to the next."""
        frames = other_threads()
        block = self._lasting_block(frames)
        if block is None:
            if self._reported:
                self._recorder.write(ev.Resumed())
            self._reported = None
            return
        kind = "soft" if block.kind == "blocked" and self._others_may_issue(frames) else block.kind
        state = (tuple(flight.id for flight in block.flights), kind)
        if state != self._reported:
            self._recorder.write(ev.Waiting(*state, block.since))
            self._reported = state

    def _lasting_block(self, frames: dict[int, FrameType]) -> Block | None:
        flights, top = self._flights, frames[self._main]
        blocks = dict(flights.blocks)
        position = (id(top), top.f_lasti, blocks.get(self._main), max(list(flights.pending), default=0))
        cpu = self._main_cpu_time()
        still, asleep = position == self._position, cpu - self._cpu < _ASLEEP_CPU
        self._position, self._cpu = position, cpu
        if not still:
            self._still_since = time.time()
        # A GPU is asked only about a rank that stands still, which is not capturing a graph.
        flights.sweep(devices=still)
        if held := [block for block in blocks.values() if block.kind == "held"]:
            return held[0]
        if not still:
            return None
        pending = list(flights.pending.values())
        # The host runs ahead of NCCL, so the op to blame is the oldest, whatever the stack says.
        if queued := [flight for flight in pending if not flight.on_host and flight.is_complete]:
            return Block(queued[:1], "device", self._still_since)
        if self._main in blocks:
            return blocks[self._main]
        if not asleep:
            return None
        ddp = [flight for flight in pending if flight.call.purpose.startswith(("DDP", "join"))]
        if ddp and top.f_code.co_filename.endswith(_DDP_WAITS):
            return Block(ddp, "blocked", self._still_since)
        return next((Block(block.flights, "soft", block.since) for block in blocks.values()), None)

    def _others_may_issue(self, frames: dict[int, FrameType]) -> bool:
        """Whether another of the program's threads has issued ops, or runs code that mentions them."""
        for thread in threading.enumerate():
            ident = thread.ident or 0
            if ident == self._main or ident not in frames or isinstance(thread, threading._DummyThread):
                continue
            codes = [frame.f_code for frame in outwards(frames[ident])]
            if isinstance(thread, threading.Timer):  # its function is not on the stack yet
                if not hasattr(thread.function, "__code__") or "torch" in (thread.function.__module__ or ""):
                    return True
                codes.append(thread.function.__code__)
            users = [code for code in codes if self._recorder.files.is_users(code.co_filename)]
            if ident in self._flights.issuers or any(_ISSUING_NAMES & set(c.co_names) for c in users):
                return True
        return False

    def _main_cpu_time(self) -> float:
        if hasattr(time, "pthread_getcpuclockid"):
            return time.clock_gettime(time.pthread_getcpuclockid(self._main))
        return time.process_time() - time.thread_time()
