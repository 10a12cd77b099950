"""Checks what DTensor takes on trust: that a tensor which it is told is replicated is equal on the ranks."""

import sys
from typing import Any

from msgspec.structs import replace

from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.c10d.callers import MADE_BY, Callers
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.sharding import groups_of
from distdebug.probes.tensors import is_capturing, plain
from distdebug.probes.training.inputs import checksum, input_tensors
from distdebug.probes.training.readings import Readings
from distdebug.recording import events as ev


class DTensors(Probe):
    """Its patches are in place only for a model's first forwards, so that later steps pay nothing."""

    name = "DTensor"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._event = ev.AssumedEqual(0, "", 0, 0, ())
        self._seen: set[str] = set()

    def watch(self, forward: Forward, nth: int) -> None:
        from torch.distributed.tensor._api import _FromTorchTensor
        from torch.distributed.tensor._redistribute import Redistribute

        if is_capturing():
            return
        inputs = input_tensors(forward)
        event = ev.AssumedEqual(forward.step.site, forward.step.name, nth, 0, tuple(tuple(it.shape) for it in inputs))
        self._event, self._seen = event, set()
        checksum(self.context.get(Readings), inputs, lambda value: setattr(event, "inputs", value))
        self.observe(_FromTorchTensor, "forward", self._from_local)
        self.observe(Redistribute, "forward", self._label)

    def _label(self, node: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """Tell an autograd node its module, which is no longer on the stack when the node's backward issues an op."""
        setattr(node, MADE_BY, self.context.get(Callers).running_module(sys._getframe(1)))
        yield None

    def _from_local(self, node: Any, tensor: Any, mesh: Any, placements: Any, run_check: bool, *_: Any) -> Observation:
        module, event = self.context.get(Callers).running_module(sys._getframe(1)), self._event
        setattr(node, MADE_BY, module)
        # With run_check, DTensor broadcasts the first rank's tensor.
        is_trusted = module and not run_check and plain(tensor) is not None and not is_capturing()
        for handle, placement in zip(groups_of(mesh) if is_trusted else (), placements, strict=False):
            group = self.context.get(Groups).find(handle)
            if group and placement.is_replicate() and handle.size() > 1 and group.event.id not in self._seen:
                self._seen.add(group.event.id)
                self._record(event, group.event.id, module, tensor)
        yield None

    def _record(self, event: ev.AssumedEqual, group: str, module: str, tensor: Any) -> None:
        def receive(value: int) -> None:  # the inputs' checksum was asked for earlier, and so has arrived
            self.recorder.write(replace(event, group=group, module=module, checksum=value))

        checksum(self.context.get(Readings), [tensor], receive)

    def on_run_end(self) -> None:
        self.patches.close()
