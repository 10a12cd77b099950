"""Takes checksums of a model's first inputs, which show whether the ranks train on the same data."""

from collections import Counter

from distdebug.probes import inventory
from distdebug.probes.base import Context, Forward, Probe
from distdebug.probes.c10d.shared_signatures import digest
from distdebug.probes.tensors import is_capturing, plain, unobserved
from distdebug.probes.training.readings import Readings
from distdebug.recording import events as ev

_CHECKED_FORWARDS = 16
"""Ranks that share their data do so from the start."""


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
        if (
            not (step.grad and forward.module.training)
            or self._forwards[step.name] >= _CHECKED_FORWARDS
            or is_capturing()
        ):
            return
        nth = self._forwards[step.name] = self._forwards[step.name] + 1
        inputs = [item.tensor for item in inventory.of_inputs(forward.module, forward.args, forward.kwargs)]
        with unobserved():
            # A sum cannot tell the order of rows, nor one one-hot batch from another, so parts are summed too.
            flat = [tensor.detach().flatten() for tensor in map(plain, inputs) if tensor is not None]
            parts = [part for each in flat for part in (each, each[::3], each[: len(each) // 2 + 1 : 7])]
        if parts:
            self.context.get(Readings).checksums(
                parts, lambda sums: self.recorder.write(ev.InputChecksum(step.site, step.name, nth, digest(sums)))
            )
