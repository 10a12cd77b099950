"""Records which GPU is the rank's own, and which GPUs it has used."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from distdebug.probes import origins
from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.devices.homes import Allotment
from distdebug.recording import events as ev

_STUCK_AFTER = 0.3


class Gpus(Probe):
    name = "GPUs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.loads: dict[int, origins.Origin] = {}
        """Where torch.load, with no map_location, first put tensors on each GPU."""
        self._reported: list[int] = []
        self.chosen: int | None = None
        """The main thread's current device, once the program has set one."""
        self.first_uses: Mapping[int, origins.Origin] = {}
        """Where each GPU was first used. Only the simulator knows this."""

    def install(self) -> None:
        self.observe(torch.cuda, "set_device", self._set_device)
        self.observe(torch.accelerator, "set_device_index", self._set_device)

    @property
    def own(self) -> str:
        """The rank's own GPU: the one that it chose, unless that is the default, or else that of its local rank."""
        if not torch.cuda.is_initialized():
            return ""
        return f"cuda:{self.chosen or self.context.settings.local_rank % torch.cuda.device_count()}"

    @property
    def allotment(self) -> Allotment:
        if not (own := self.own):
            return Allotment()
        count, settings = torch.cuda.device_count(), self.context.settings
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", settings.nproc))
        # Only the usual arrangement, in which each rank has the GPU with its number, tells where the others are.
        is_usual = own == f"cuda:{settings.local_rank}" and count >= ranks
        taken = frozenset(f"cuda:{index}" for index in range(ranks if is_usual else 0)) - {own}
        return Allotment(own, taken, count >= 2 * ranks)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Let another thread read the rank's GPU tensors, on a stream of its own if the usual one is stuck."""
        if self.chosen:  # each thread has its own current device, which begins as cuda:0
            torch.cuda.set_device(self.chosen)
        if (
            not torch.cuda.is_initialized()
            or torch.cuda.current_device() not in used_gpus()
            or _becomes_idle(torch.cuda.current_stream())
        ):
            yield
            return
        # torch hands out streams from a pool, which NCCL draws from too.
        streams = (torch.cuda.Stream(priority=-1) for _ in range(32))
        with torch.cuda.stream(next((stream for stream in streams if stream.query()), None)):
            yield

    def _set_device(self, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None and threading.current_thread() is threading.main_thread() and torch.cuda.is_available():
            self.chosen = torch.cuda.current_device()

    def on_run_end(self) -> None:
        if (used := list(used_gpus())) != self._reported:
            self._reported = used
            uses = tuple(map(self._use_of, used))
            self.recorder.write(ev.UsedGpus(uses, self.own, torch.cuda.device_count(), self.chosen is not None))

    def _use_of(self, index: int) -> ev.GpuUse:
        origin = self.loads.get(index) or self.first_uses.get(index)
        stack, unpickled = (self.recorder.stack(origin.positions), origin.how == "unpickled") if origin else ((), False)
        return ev.GpuUse(f"cuda:{index}", torch.cuda.max_memory_allocated(index), stack, index in self.loads, unpickled)


def _becomes_idle(stream: Any) -> bool:
    event, deadline = stream.record_event(), time.monotonic() + _STUCK_AFTER
    while not event.query() and time.monotonic() < deadline:
        time.sleep(0.005)
    return event.query()


def used_gpus() -> Iterator[int]:
    """Yield the GPUs on which this process has a context."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return filter(torch._C._cuda_hasPrimaryContext, range(count)) if count else iter(())
