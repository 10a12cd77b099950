"""Leaves a trace of the ends that say nothing: signals, `os._exit`, and exceptions in other threads."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from distdebug.probes.frames import outwards, position
from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.sources import in_worker
from distdebug.recording.writer import open_for_append

_WORKER_DIES_WITHIN = 1.0


class Deaths:
    def __init__(self, recorder: Recorder, folder: Folder) -> None:
        self._recorder = recorder
        self._folder = folder

    def install(self, patches: Patches) -> None:
        # A file of its own, because the program may have sent stderr to /dev/null.
        fault = open_for_append(self._folder.fault(self._recorder.rank))
        os.ftruncate(fault, 0)
        patches.callback(os.close, fault)
        faulthandler.enable(fault)
        patches.callback(faulthandler.disable)
        faulthandler.register(signal.SIGTERM, fault, chain=True)
        patches.callback(faulthandler.unregister, signal.SIGTERM)
        os.register_at_fork(after_in_child=_forget_fault_file)
        patches.wrap(os, "_exit", self._exit)
        patches.wrap(signal_handling, "_set_worker_signal_handlers", self._start_worker)
        patches.wrap(_MultiProcessingDataLoaderIter, "_try_get_data", _receive_batch)
        patches.wrap(threading, "excepthook", self._thread_died)
        patches.wrap(Future, "set_exception", self._future_failed)

    def worker_stack(self) -> ev.Stack:
        """Where the DataLoader worker that a signal has just ended was. It is read once."""
        path = self._folder.worker_fault(self._recorder.rank)
        try:
            text = path.read_text(errors="replace")
            os.truncate(path, 0)
        except OSError:
            return ()
        return in_worker(self._recorder.files.parse_fault(text))

    def _exit(self, original: Callable[..., Any], status: int) -> None:
        if self._recorder.in_rank:
            positions = [position(frame) for frame in outwards(sys._getframe())]
            self._recorder.write(ev.Exiting(self._recorder.stack(reversed(positions)), status))
        original(status)

    def _start_worker(self, original: Callable[[], None]) -> None:
        original()
        # After torch's handlers, so that ours writes the stack first and then hands over to them.
        faulthandler.enable(open_for_append(self._folder.worker_fault(self._recorder.rank)))

    def _thread_died(self, original: Callable[..., Any], details: Any) -> None:
        if isinstance(details.exc_value, Exception):
            self._recorder.write(ev.Raised("thread", self._recorder.error(details.exc_value)))
        original(details)

    def _future_failed(self, original: Callable[..., Any], future: Any, exception: Any) -> None:
        if isinstance(exception, Exception) and self._recorder.active:
            self._recorder.write(ev.Raised("thread", self._recorder.error(exception)))
        original(future, exception)


def _receive_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except (ConnectionError, EOFError):
        # A dying worker's sockets close before its SIGCHLD, on which torch raises the error that says how it died.
        time.sleep(_WORKER_DIES_WITHIN)
        raise


def _forget_fault_file() -> None:
    faulthandler.disable()
    faulthandler.unregister(signal.SIGTERM)
