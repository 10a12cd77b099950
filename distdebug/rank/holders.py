"""What held a device's memory when an allocation failed."""

import re
from collections import Counter
from types import FrameType

import torch

from distdebug.probes import inventory, origins
from distdebug.probes.frames import variables
from distdebug.probes.suite import Probes

_ROLES = {"parameter": "parameters", "gradient": "gradients", "optimizer": "optimizer state"}
_MOST_HOLDERS = 6
_ASKED = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def find_holders(error: BaseException, frames: list[FrameType], probes: Probes) -> dict[str, int]:
    """Bytes by holder, largest first. Each storage counts once, for the first holder that is found."""
    on_gpu = isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized()
    names = {name: value for frame in reversed(frames) for name, value in variables(frame).items()}
    tensors = [
        (f"{_ROLES.get(item.role, 'buffers and attributes')} of `{name}`", item.tensor)
        for name, model in probes.devices.models(names)
        for item in inventory.of_model(model, list(probes.devices.optimizers))
    ]
    for name, value in names.items():
        found = [tensor for _, tensor in inventory.leaves(value, name, (torch.Tensor,), most=100_000)]
        graph = ", with their graphs" if len(found) > 1 and any(tensor.grad_fn for tensor in found) else ""
        tensors += [(f"`{name}`" + (f" ({len(found)} tensors{graph})" if len(found) > 1 else ""), t) for t in found]
    held: Counter[str] = Counter()
    seen = set()
    for holder, tensor in tensors:
        storage = origins.storage(tensor)
        if storage is not None and storage._cdata not in seen and (tensor.is_cuda if on_gpu else tensor.is_cpu):
            seen.add(storage._cdata)
            held[holder] += storage.nbytes()
    if on_gpu:
        allocated = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
        held["activations kept for backward, and the rest"] = allocated - held.total()
    # One outsized tensor is the fault, and then the largest holder must not be blamed.
    if (asked := _ASKED.search(str(error))) and (nbytes := float(asked[1]) * _UNITS[asked[2]]) > held.total():
        held["asked for at once, and refused"] = int(nbytes)
    return {holder: nbytes for holder, nbytes in held.most_common(_MOST_HOLDERS) if nbytes > 0}
