"""Takes checksums of a model's first inputs, which show whether the ranks train on the same data."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from distdebug.probes.base import Context, Forward, Probe
from distdebug.probes.c10d.shared_signatures import digest
from distdebug.probes.tensors import is_capturing, plain, unobserved
from distdebug.probes.training.readings import Readings
from distdebug.recording import events as ev

CHECKED_FORWARDS = 16
"""Ranks that share their data, or fail to, do so from the start."""


class Inputs(Probe):
    name = "inputs"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._forwards: Counter[str] = Counter()

    def on_run_start(self, run: int) -> None:
        self._forwards.clear()

    def on_forward(self, forward: Forward) -> None:
        step = forward.step
        if self._forwards[step.name] >= CHECKED_FORWARDS or not (step.grad and forward.module.training):
            return
        if is_capturing():
            return
        nth = self._forwards[step.name] = self._forwards[step.name] + 1
        if inputs := input_tensors(forward):
            shapes = tuple(tuple(each.shape) for each in inputs)
            event = ev.InputChecksum(step.site, step.name, nth, 0, shapes, _origin(inputs))
            checksum(self.context.get(Readings), inputs, lambda it: self.recorder.write(replace(event, checksum=it)))


def input_tensors(forward: Forward) -> list[Any]:
    tensors = (plain(item.tensor) for item in forward.inputs)
    return [tensor for tensor in tensors if tensor is not None]


def checksum(readings: Readings, tensors: list[Any], receive: Callable[[int], None]) -> None:
    with unobserved():
        # A sum cannot tell the order of rows, nor one one-hot batch from another, so parts are summed too.
        flat = [tensor.detach().flatten() for tensor in tensors]
        parts = [part for each in flat for part in (each, each[::3], each[: len(each) // 2 + 1 : 7])]
    readings.checksums(parts, lambda sums: receive(digest(sums)))


def _origin(inputs: list[Any]) -> ev.InputOrigin:
    with unobserved():
        if any(each.grad_fn is not None for each in inputs):
            return "activation"
        floats = (each for each in inputs if each.is_floating_point() and each.dim() > 1)
        return "columns" if any(each.stride(-2) > each.size(-1) * each.stride(-1) for each in floats) else "batch"
