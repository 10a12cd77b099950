"""Leaves a trace of the endings that would leave none: signals, `os._exit`, and exceptions in other threads."""

import faulthandler
import os
import signal
import sys
import threading
from concurrent.futures import Future
from typing import Any

from distdebug.probes.base import Observation, Probe
from distdebug.probes.frames import positions
from distdebug.recording import events as ev
from distdebug.recording.writer import open_for_append


class Faults(Probe):
    name = "faults"

    def install(self) -> None:
        # A file of its own, because the program may have sent stderr to /dev/null.
        fault = open_for_append(self.context.settings.folder.fault(self.recorder.rank))
        os.ftruncate(fault, 0)
        faulthandler.enable(fault)
        faulthandler.register(signal.SIGTERM, fault, chain=True)
        self._fault = fault
        if not self.context.settings.launched:
            self.observe(signal, "signal", self._set_handler)
        os.register_at_fork(after_in_child=_forget_fault_file)
        self.observe(os, "_exit", self._exit)
        self.observe(threading, "excepthook", lambda details: self._thread_failed(details.exc_value))
        self.observe(Future, "set_exception", lambda _future, exception: self._thread_failed(exception))

    def _set_handler(self, signalnum: int, handler: Any) -> Observation:
        """Stay in front of the program's own handler, so that a SIGTERM that it handles still leaves a stack."""
        if signalnum == signal.SIGTERM and threading.current_thread() is threading.main_thread():
            faulthandler.unregister(signal.SIGTERM)
            yield None
            if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
                faulthandler.register(signal.SIGTERM, self._fault, chain=True)

    def _exit(self, status: int) -> Observation:
        self.recorder.write(ev.Exiting(self.recorder.stack(positions(sys._getframe(1))), status))
        yield None

    def _thread_failed(self, exception: Any) -> Observation:
        if isinstance(exception, Exception):
            self.recorder.write(ev.Raised("thread", self.recorder.error(exception)))
        yield None


def _forget_fault_file() -> None:
    faulthandler.disable()
    faulthandler.unregister(signal.SIGTERM)
