"""What held a device's memory when an allocation failed."""

from collections import Counter
from types import FrameType

import torch

from distdebug.probes import inventory, origins
from distdebug.probes.frames import variables
from distdebug.probes.suite import Probes

_ROLES = {"parameter": "parameters", "gradient": "gradients", "optimizer": "optimizer state"}
_MOST_HOLDERS = 6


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
    return {holder: nbytes for holder, nbytes in held.most_common(_MOST_HOLDERS) if nbytes > 0}
