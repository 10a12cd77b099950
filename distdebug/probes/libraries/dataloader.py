"""DataLoader: its epochs and batches, the order that its sampler draws, and how its workers fail."""

import faulthandler
import itertools
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import DistributedSampler, dataloader
from torch.utils.data._utils import signal_handling

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.frames import variables
from distdebug.probes.pickling import find_unpicklable
from distdebug.probes.training.steps import Steps
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev
from distdebug.recording.sources import in_worker
from distdebug.recording.writer import open_for_append

_WORKER_DIES_WITHIN = 1.0


class DataLoaders(Probe):
    name = "DataLoader"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps = context.get(Steps)
        self._epochs = itertools.count(1)
        self._samplers = WeakIdMap[int]()
        self._fault_file = context.settings.folder.worker_fault(self.recorder.rank)

    def install(self) -> None:
        self.observe(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        self.patches.wrap(dataloader._MultiProcessingDataLoaderIter, "_try_get_data", _receive_batch)
        self.patches.wrap(signal_handling, "_set_worker_signal_handlers", self._start_worker)

    def _next_batch(self, iterator: Any) -> Observation:
        if iterator._num_yielded == 0 or not hasattr(iterator, "_distdebug_epoch"):
            iterator._distdebug_epoch = str(next(self._epochs))
            self._steps.record("loader", iterator._distdebug_epoch)
            self._record_order(iterator)
        since = time.time()
        batch, error = yield None
        if error is None:
            self._steps.record("batch", iterator._distdebug_epoch, since)
            if iterator._num_workers > 1:
                self.context.call(Probe.on_worker_batch, iterator, batch)
        elif isinstance(error, StopIteration):
            self._steps.record("exhausted", iterator._distdebug_epoch)
        elif isinstance(error, Exception):
            self._steps.record_error("DataLoader", error)

    def _record_order(self, iterator: Any) -> None:
        sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
        shuffles = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.shuffle
        if shuffles and self.context.settings.silent_checks != "off":
            serial = self._samplers.setdefault(sampler, self.recorder.new_id())
            facts = (sampler.seed, sampler.epoch, sampler.rank, sampler.num_replicas, sampler.total_size)
            self.recorder.write(ev.Shuffled(iterator._distdebug_epoch, serial, *map(int, facts)))

    def _start_worker(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        # After torch's handlers, so that ours writes the stack first and then hands over to them.
        with suppress(OSError):
            faulthandler.enable(open_for_append(self._fault_file))

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        files = self.recorder.files
        if "in DataLoader worker process" in error.message:
            error.worker_stack = files.parse_traceback(error.message)
        elif "DataLoader worker (pid" in error.message:
            error.message += _how_it_ended(exception)
            with suppress(OSError):
                error.worker_stack = in_worker(files.parse_fault(self._fault_file.read_text(errors="replace")))
                os.truncate(self._fault_file, 0)
        elif (loader := _loader_being_started(exception)) is not None:
            parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
            error.unpicklable = find_unpicklable(parts, self.recorder)


def _receive_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except (ConnectionError, EOFError):
        # A dying worker's sockets close before its SIGCHLD, on which torch raises the error that says how it died.
        time.sleep(_WORKER_DIES_WITHIN)
        raise


def _how_it_ended(exception: BaseException) -> str:
    """torch does not say, if it happens to poll the worker before it has handled SIGCHLD."""
    *_, (frame, _) = traceback.walk_tb(exception.__traceback__)
    for worker in variables(frame).get("failed_workers", ()):
        code = worker.exitcode
        return (
            f". It was killed by signal: {signal.strsignal(-code)}" if code < 0 else f". It ended with exit code {code}"
        )
    return ""


def _loader_being_started(exception: BaseException) -> Any:
    frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
    if not any(frame.f_code.co_filename.endswith("multiprocessing/reduction.py") for frame in frames):
        return None
    starts = (frame for frame in frames if frame.f_code.co_filename.endswith("utils/data/dataloader.py"))
    return next((loader for frame in starts if (loader := variables(frame).get("loader")) is not None), None)
