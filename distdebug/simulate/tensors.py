"""Makes tensors and storages report their simulated device, and keep it when saved, loaded or sent."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from distdebug.probes import origins
from distdebug.probes.patches import Patches
from distdebug.simulate.gpus import CPU, GPUS, REAL_CPU, allocation, as_device, device_of

_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def install(patches: Patches) -> None:
    patches.replace(torch.Tensor, "device", property(_device))
    patches.replace(torch.Tensor, "is_cuda", property(lambda tensor: _device(tensor).type == "cuda"))
    patches.replace(torch.Tensor, "is_cpu", property(lambda tensor: _device(tensor).type == "cpu"))
    patches.wrap(torch.Tensor, "_make_wrapper_subclass", _make_wrapper)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    patches.wrap(torch.UntypedStorage, "resize_", _resize)
    patches.wrap(torch.UntypedStorage, "_new_shared", _new_shared)
    patches.replace(torch.UntypedStorage, "cuda", _storage_cuda)
    for kind in _LEGACY_TYPES:
        patches.replace(torch.cuda, f"{kind}Tensor", _legacy_type(f"{kind}Tensor"))
    patches.wrap(torch, "set_default_tensor_type", _set_default_type)
    registry = [(1, _location, _restore), *torch.serialization._package_registry]
    patches.replace(torch.serialization, "_package_registry", registry)
    ForkingPickler.register(torch.Tensor, _reduce)
    patches.callback(ForkingPickler.register, torch.Tensor, reductions.reduce_tensor)


def _device(tensor: Any) -> Any:
    if (index := device_of(tensor)) != CPU and not GPUS.thread.in_higher_order_operator:
        return as_device(index)
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def _make_wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") is not None and GPUS.parse(kwargs["device"]) is not None:
        kwargs["device"] = REAL_CPU
    return original(*args, **kwargs)


def _group_by_device(_original: Any, lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    groups: dict[Any, Any] = {}
    for index, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for into, tensors in zip(grouped, lists, strict=True):
            into.extend(tensors[index : index + 1])
        indices.extend([index] if with_indices else [])
    return groups


def _resize(original: Callable[..., Any], storage: Any, nbytes: int) -> Any:
    if held := allocation(storage):
        held.resize(nbytes)
    return original(storage, nbytes)


def _new_shared(original: Callable[..., Any], size: int, *, device: Any = "cpu") -> Any:
    index = GPUS.parse(device)
    if index in (None, CPU):
        return original(size, device=device)
    storage = torch.UntypedStorage(size)
    GPUS.place(storage, GPUS.index(index), None)
    return storage


def _storage_cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    copy = storage.clone()
    GPUS.place(copy, GPUS.index(device), GPUS.here("moved"))
    return copy


def _location(storage: Any) -> str | None:
    held = allocation(storage)
    return None if held is None else f"cuda:{held.device}"


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    GPUS.place(storage, GPUS.index(location), GPUS.here("loaded"))
    return storage


def _reduce(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if (device := device_of(tensor)) == CPU:
        return reductions.reduce_tensor(tensor)
    return _arrive, (tensor.detach().cpu(), device, tensor.requires_grad)


def _arrive(tensor: Any, device: int, requires_grad: bool) -> Any:
    GPUS.place(origins.storage(tensor), device, None)
    return tensor.requires_grad_(requires_grad)


class _LegacyType(type):
    """The metaclass of the legacy tensor types, such as `torch.cuda.FloatTensor`."""

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == f"torch.cuda.{cls.__name__}"


def _set_default_type(original: Callable[[Any], None], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)


def _legacy_type(name: str) -> type:
    return _LegacyType(name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype, "is_cuda": True})
