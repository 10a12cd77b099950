"""Notices when the rank stops for an op, and says how sure it is that nothing else can run."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.c10d.backend import backends_in
from distdebug.probes.c10d.collectives import BELOW_PROBE
from distdebug.probes.c10d.pending import Block, PendingOp, PendingOps
from distdebug.probes.frames import other_threads, outwards
from distdebug.probes.patches import uncompiled
from distdebug.probes.tensors import storage_id
from distdebug.recording import events as ev

# DDP waits in C++, below a frame in one of these files.
_NATIVE_WAITS = ("torch/autograd/graph.py", "torch/nn/parallel/distributed.py", "torch/distributed/utils.py")
_IS_ON_HOST = attrgetter("on_host")
_ASLEEP_CPU = 0.002
_LONGEST_POLL = 1.5
"""A loop counts as waiting until it has not asked for so many seconds, or for twice its last pause."""


@dataclass
class _Polling:
    """The program's questions whether ops have completed, since it last did anything else."""

    ops: dict[int, PendingOp]
    since: float
    latest: float
    pause: float = 0.0


class Waits(Probe):
    name = "waits"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending = context.get(PendingOps)
        self._main = threading.main_thread().ident or 0
        self._position: object = None
        self._still_since = 0.0
        self._cpu = 0.0
        self._reported: object = None
        self._polling: _Polling | None = None

    def install(self) -> None:
        self.bracket(dist.Work, "wait", self._wait, self._waited)
        self.observe(dist.Work, "get_future", self._get_future)
        self.bracket(torch._C.Future, "wait", self._wait, self._waited)
        self.observe(torch._C.Future, "then", self._chain)
        self.observe(torch._C, "_collect_all", self._chain)
        self.observe(dist.Work, "is_completed", self._poll)
        self.observe(torch._C.Future, "done", self._poll)
        # Functional collectives are waited for by an operator, which is observed through this attribute.
        redispatch_boxed = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
        self._redispatch = lambda keyset, tensor: redispatch_boxed(keyset & BELOW_PROBE, tensor)
        self.bracket(self, "_redispatch", self._wait_tensor, self._waited)
        library = torch.library.Library("_c10d_functional", "IMPL")
        self.patches.callback(library._destroy)
        library.impl("wait_tensor", uncompiled(self._redispatch), "BackendSelect", with_keyset=True)

    def _wait(self, handle: Any, timeout: timedelta | None = None) -> list[PendingOp] | None:
        return self._block(self._pending.find(id(handle)), "soft" if timeout else "blocked")

    def _wait_tensor(self, _keyset: Any, tensor: Any) -> list[PendingOp] | None:
        return self._block(self._pending.find(storage_id(tensor)), "blocked")

    def _block(self, ops: list[PendingOp], kind: ev.WaitKind) -> list[PendingOp] | None:
        if not ops:
            return None
        if not all(map(_IS_ON_HOST, ops)):
            for backend in backends_in(self.context):
                backend.before_wait(ops)
        self._pending.block(ops, kind)
        return ops

    def _waited(self, ops: list[PendingOp], failed: bool) -> None:
        since = self._pending.unblock(failed=failed)
        for op in ops:
            if op.on_host or op.call.op == "barrier":  # otherwise the wait only ordered streams
                self._pending.complete(op, since)
        if not all(map(_IS_ON_HOST, ops)):
            for backend in backends_in(self.context):
                backend.after_wait(ops)

    def _get_future(self, work: Any) -> Observation:
        future, _ = yield None
        for op in self._pending.find(id(work)):
            self._pending.attach(op, future)

    def _chain(self, futures: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """A future that is made from others cannot complete before their ops have."""
        chained, _ = yield None
        for future in futures if isinstance(futures, list) else [futures]:
            for op in self._pending.find(id(future)) if chained is not None else ():
                self._pending.attach(op, chained)

    def _poll(self, handle: Any) -> Observation:
        done, _ = yield None
        if done or threading.get_ident() != self._main or not (ops := self._pending.find(id(handle))):
            return
        now = time.time()
        polling = self._polling = self._lasting_poll(now) or _Polling({}, now, now)
        polling.ops = polling.ops | {op.id: op for op in ops}
        polling.pause, polling.latest = max(polling.pause, now - polling.latest), now

    def _lasting_poll(self, now: float) -> _Polling | None:
        polling, event = self._polling, self.recorder.latest
        if polling is None or (isinstance(event, (ev.Step, ev.Ended, ev.Issued)) and event.t > polling.since):
            return None
        return polling if not polling.pause or now - polling.latest < max(_LONGEST_POLL, 2 * polling.pause) else None

    def on_run_end(self) -> None:
        self._polling = None

    def on_tick(self) -> None:
        """Record a wait once it has lasted from one tick to the next."""
        if self.recorder.interrupted.is_set():
            return
        frames = other_threads()
        block = self._lasting_block(frames) if self._main in frames else None
        polls = False
        if block is None and (polling := self._lasting_poll(time.time())) and polling.pause:
            # It may give up, or do something useful between its questions.
            polls = bool(ops := list(filter(self._pending.has, polling.ops.values())))
            block = Block(ops, "soft", polling.since) if ops else None
        if block is None:
            if self._reported:
                self.recorder.write(ev.Resumed())
            self._reported = None
            return
        kind = "soft" if block.kind == "blocked" and self._others_may_issue(frames) else block.kind
        state = (tuple(op.id for op in block.ops), kind, block.queued, polls)
        if state != self._reported:
            self.recorder.write(ev.Waiting(state[0], kind, block.since or self._still_since, block.queued, polls))
            self._reported = state

    def _lasting_block(self, frames: dict[int, FrameType]) -> Block | None:
        pending, top = self._pending, frames[self._main]
        blocks = dict(pending.blocks)
        position = (id(top), top.f_lasti, blocks.get(self._main), pending.latest)
        cpu = self._main_cpu_time()
        still, asleep = position == self._position, cpu - self._cpu < _ASLEEP_CPU
        self._position, self._cpu = position, cpu
        if not still:
            self._still_since = time.time()
        pending.poll()
        if held := [block for block in blocks.values() if block.kind == "held"]:
            return held[0]
        if not still:
            return None
        native = top.f_code.co_filename.endswith(_NATIVE_WAITS)
        # On a GPU, a backward's ops come from a thread of autograd's own, for which the main thread waits.
        own = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
        block = blocks.get(self._main) or next((blocks[it] for it in blocks if native and it not in own), None)
        # The host runs ahead of a GPU, so the op to blame may be older than what the stack shows.
        on_device = next(filter(None, (it.device_wait(top, block) for it in backends_in(self.context))), None)
        if on_device or block or not asleep:
            return on_device or block
        ops = (op for op in pending.all() if op.on_host and op.call.issuer in (ev.Issuer.DDP, ev.Issuer.JOIN))
        if native and (of_ddp := list(ops)):
            return Block(of_ddp, "blocked", self._still_since)
        return next((replace(block, kind="soft") for block in blocks.values()), None)

    def _others_may_issue(self, frames: dict[int, FrameType]) -> bool:
        """Whether another of the program's threads has issued ops, or runs code that could."""
        for thread in threading.enumerate():
            ident = thread.ident or 0
            if ident == self._main or ident not in frames or isinstance(thread, threading._DummyThread):
                continue
            running = [(frame.f_code, frame.f_globals) for frame in outwards(frames[ident])]
            if isinstance(thread, threading.Timer):  # its function is not on the stack yet
                if not hasattr(thread.function, "__code__") or _is_distributed(thread.function):
                    return True
                running.append((thread.function.__code__, thread.function.__globals__))
            if ident in self._pending.issuing_threads or any(self._reaches_c10d(*it, set()) for it in running):
                return True
        return False

    def _reaches_c10d(self, code: CodeType, names: dict[str, Any], visited: set[CodeType]) -> bool:
        """Whether code of the user's refers to torch.distributed, itself or through the user's other functions."""
        if code in visited or not self.recorder.files.is_users(code.co_filename):
            return False
        visited.add(code)
        values = list(_named_values(code, names))
        inner = [(each, names) for each in code.co_consts if isinstance(each, CodeType)]
        inner += [(each.__code__, each.__globals__) for each in values if isinstance(each, FunctionType)]
        imports_it = any(name.startswith("torch.distributed") for name in code.co_names)
        return imports_it or any(map(_is_distributed, values)) or any(self._reaches_c10d(*it, visited) for it in inner)

    def _main_cpu_time(self) -> float:
        if hasattr(time, "pthread_getcpuclockid"):
            return time.clock_gettime(time.pthread_getcpuclockid(self._main))
        return time.process_time() - time.thread_time()


def _named_values(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """Yield what a function's names may stand for: globals, and members of the modules and classes among those."""
    owners = [names, *(vars(each) for each in list(names.values()) if isinstance(each, type))]
    owners += [vars(module) for name in code.co_names if isinstance(module := names.get(name), ModuleType)]
    return (owner[name] for owner in owners for name in code.co_names if name in owner)


def _is_distributed(value: Any) -> bool:
    if isinstance(value, (ModuleType, FunctionType)):
        return (value.__name__ if isinstance(value, ModuleType) else value.__module__ or "").startswith(
            "torch.distributed"
        )
    return isinstance(value, dist.ProcessGroup)
