"""After an allocation has failed, works out what held the memory."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from distdebug.probes import inventory, origins
from distdebug.probes.base import Probe
from distdebug.probes.devices.placement import Placement
from distdebug.probes.frames import user_variables
from distdebug.probes.training.parameters import Parameters
from distdebug.recording.events import Allocation, Error

_MOST_ALLOCATIONS = 6
_REQUEST = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class OutOfMemory(Probe):
    name = "memory"

    def on_error(self, exception: BaseException, error: Error) -> None:
        if not (
            isinstance(exception, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in error.message
        ):
            return
        on_gpu = isinstance(exception, torch.OutOfMemoryError) and torch.cuda.is_initialized()
        held: Counter[Allocation] = Counter()
        counted = set()
        for owner, tensor in self._tensors(user_variables(exception, self.recorder.files)):
            storage = origins.storage(tensor)
            if storage is not None and storage._cdata not in counted and (tensor.is_cuda if on_gpu else tensor.is_cpu):
                counted.add(storage._cdata)
                held[owner] += storage.nbytes()
        if on_gpu:
            allocated = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
            held[Allocation("activations", 0)] = allocated - held.total()
        # If one outsized tensor is the fault, the largest owner must not be blamed.
        if (request := _REQUEST.search(error.message)) and (
            size := float(request[1]) * _UNITS[request[2]]
        ) > held.total():
            held[Allocation("request", 0)] = int(size)
        largest = held.most_common(_MOST_ALLOCATIONS)
        error.allocations = tuple(replace(owner, nbytes=nbytes) for owner, nbytes in largest if nbytes > 0)

    def _tensors(self, variables: dict[str, Any]) -> Iterator[tuple[Allocation, Any]]:
        """Yield the tensors of the models, and then of the user's variables, each with its owner."""
        for name, model in self.context.get(Placement).models(variables):
            for _, role, tensor in inventory.of_model(model, list(self.context.get(Parameters).optimizers)):
                yield (
                    Allocation("model", 0, name, role if role in ("parameter", "gradient", "optimizer") else "buffer"),
                    tensor,
                )
        for name, value in variables.items():
            tensors = [tensor for _, tensor in inventory.leaves(value, name, (torch.Tensor,), most=100_000)]
            owner = Allocation("variable", 0, name, "value", len(tensors), any(each.grad_fn for each in tensors))
            yield from ((owner, tensor) for tensor in tensors)
