"""DeepSpeed's ZeRO-3 gathers each module's parameters as it is called. This records which modules a rank called."""

import sys
from collections import deque
from typing import Any

from distdebug.probes.base import Observation, Probe
from distdebug.probes.tensors import in_backward
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev
from distdebug.recording.issuers import Caller

_FORWARDS_KEPT = 4
"""Ranks that have parted hang within a step, and the forwards before that show the usual order."""


class ZeroStage3(Probe):
    name = "DeepSpeed"
    module = "deepspeed.runtime.zero.parameter_offload"
    callers = (
        Caller(r"zero/partitioned_param_coordinator\.py:reset_step", ev.Issuer.LIBRARY, via="ZeRO-3 order check"),
        Caller(r"zero/partitioned_param_coordinator\.py", ev.Issuer.LIBRARY, via="ZeRO-3 parameters"),
    )

    def install(self) -> None:
        self._modules = WeakIdMap[list[Any]]()
        self.on_run_start(0)
        self.observe(sys.modules[self.module].DeepSpeedZeRoOffload, "pre_sub_module_forward_function", self._call)

    def on_run_start(self, run: int) -> None:
        self._forwards: deque[list[tuple[str, int]]] = deque(maxlen=_FORWARDS_KEPT)
        self._begun = self._calls = self._calls_at_tick = self._calls_written = 0

    def _call(self, offload: Any, module: Any) -> Observation:
        if not in_backward():
            if module is offload.module:
                self._forwards.append([])
                self._begun += 1
                if module not in self._modules:
                    self._modules.update((part, [path, None]) for path, part in module.named_modules())
            elif self._forwards and (known := self._modules.get(module)) and _is_gathered(module):
                known[1] = known[1] or self.recorder.here()
                self._forwards[-1].append((known[0], known[1]))
            self._calls += 1
        yield None

    def on_tick(self) -> None:
        """Write only once the rank stands still, so that a job that trains pays for no record of each module."""
        if self._calls == self._calls_at_tick:
            self.on_run_end()
        self._calls_at_tick = self._calls

    def on_run_end(self) -> None:
        if self._calls != self._calls_written:
            self._calls_written, forwards = self._calls, list(self._forwards)
            self.recorder.write(ev.ModuleOrder(self._begun, tuple(map(tuple, forwards))))


def _is_gathered(module: Any) -> bool:
    return bool(module._parameters) or getattr(module, "_z3_leaf", False)
