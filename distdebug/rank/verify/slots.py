"""A job's parameters and buffers, under names that are the same however the model is wrapped and sharded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from distdebug.probes.tensors import dtype_name, unobserved
from distdebug.probes.wrappers import plain_path, unwrapped, wrappers_in
from distdebug.rank.verify.blobs import Blobs
from distdebug.recording.traces import Piece


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor, which may be a DTensor."""

    name: str
    tensor: Any
    """What an optimizer would hold."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def weights(self) -> Any:
        return self.tensor.data

    def gradient(self) -> Any:
        return self.tensor.grad

    def save(self, blobs: Blobs, value: Any) -> Piece:
        """Write the weights or the gradient. For a DTensor this is a collective."""
        if value is None:
            return Piece("", dtype_name(self.tensor.dtype), self.shape)
        with torch.no_grad():
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        return blobs.put_tensor(whole.wait() if hasattr(whole, "trigger_wait") else whole)


@dataclass(frozen=True, eq=False)
class FlatSlot(Slot):
    """A parameter that FSDP1 has flattened, of which this rank holds some consecutive elements."""

    flat: Any
    whole_shape: tuple[int, ...]
    window: slice
    """Of the rank's shard of `flat`."""
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape

    def weights(self) -> Any:
        return getattr(self.flat, "_local_shard", self.flat).data[self.window]

    def gradient(self) -> Any:
        gradient = self.tensor.grad
        return gradient[self.window] if gradient is not None and self.tensor is self.flat else gradient

    def save(self, blobs: Blobs, value: Any) -> Piece:
        if value is None:
            return Piece("", dtype_name(self.tensor.dtype), (self.window.stop - self.window.start,), self.start)
        return blobs.put_tensor(value.reshape(-1), self.start)


class Slots:
    def __init__(self) -> None:
        self.models: list[str] = []
        """The names of the models, in the order of their first calls."""
        self._by_tensor: dict[int, list[Slot]] = {}
        self._buffers: dict[tuple[int, str], str] = {}

    def __iter__(self) -> Iterator[Slot]:
        return (slot for slots in self._by_tensor.values() for slot in slots)

    def of_model(self, model: Any, name: str) -> list[Slot]:
        """List a model's parameters and buffers. Those that an earlier model shares keep their first names."""
        root, number, found = unwrapped(model), len(self.models), []
        for tensor, slots in _parameters(root, f"{number}:").items():
            found += self._by_tensor.setdefault(tensor, slots)
        for path, module in root.named_modules():
            for own, buffer in module.named_buffers(recurse=False):  # a module may replace these
                key = self._buffers.setdefault((id(module), own), f"{number}:{plain_path(f'{path}.{own}')}")
                found.append(Slot(key, buffer))
        if any(slot.name.startswith(f"{number}:") for slot in found):
            self.models.append(name)
        return [slot for slot in found if not (torch.nn.parameter.is_lazy(slot.tensor) or slot.tensor.is_meta)]

    def of_optimizer(self, optimizer: Any, number: int) -> Iterator[tuple[int, Slot]]:
        """Yield what an optimizer trains, each with the index of its group."""
        for index, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                loose = Slot(f"optimizer {number}:param_groups[{index}]['params'][{position}]", tensor)
                yield from ((index, slot) for slot in self._by_tensor.setdefault(id(tensor), [loose]))


def _parameters(root: Any, prefix: str) -> dict[int, list[Slot]]:
    """Return the slots of a model's parameters, by the ids of the tensors that an optimizer would hold."""
    # A unit of FSDP2's that is gathered shows other parameters than its optimizer holds.
    managed = [it for unit, wrapper in wrappers_in(root) if wrapper.kind == "FSDP" for it in wrapper.managed(unit)]
    sharded = {id(it.parameters[-1]): it.parameters[0] for it in managed if not it.is_flat}
    flattened = {id(each) for it in managed if it.is_flat for each in it.parameters}
    found: dict[int, list[Slot]] = {}
    for path, module in root.named_modules():
        if handle := vars(module).get("_handle"):
            for slot in _flat_slots(handle.flat_param, prefix, path):
                found.setdefault(id(slot.tensor), []).append(slot)
        for own, tensor in module.named_parameters(recurse=False):
            if id(tensor) not in flattened:
                tensor = sharded.get(id(tensor), tensor)
                found.setdefault(id(tensor), [Slot(prefix + plain_path(f"{path}.{own}"), tensor)])
    return found


def _flat_slots(flat: Any, prefix: str, unit: str) -> Iterator[FlatSlot]:
    holders = flat._params or [flat] * len(flat._fqns)
    for path, holder, shape, part in zip(flat._fqns, holders, flat._shapes, flat._shard_param_infos, strict=True):
        offset, size, start = part[1:4] if part.in_shard else (0, 0, 0)
        name = prefix + plain_path(f"{unit}.{path}")
        yield FlatSlot(name, holder, flat, tuple(shape), slice(offset, offset + size), start)


def local(tensor: Any) -> Any:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def squared_norm(gradient: Any) -> float:
    """Return the squared norm of this rank's part of a gradient."""
    if gradient is None:
        return 0.0
    values = local(gradient)
    with unobserved():
        values = values.coalesce().values() if values.is_sparse else values
        return float(torch.linalg.vector_norm(values.float() if values.element_size() < 4 else values)) ** 2
