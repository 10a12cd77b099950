"""CUDA's checks that are made above the operators, where `operators.py` cannot see them."""

from collections.abc import Callable
from typing import Any

import torch

from distdebug.simulate.gpus import CPU, as_device, device_of, tensors_in


def check_gradient(tensor: Any, gradient: Any) -> None:
    if _is_misplaced(gradient, tensor):
        raise RuntimeError(
            f"attempting to assign a gradient with device '{gradient.device}' to a tensor with device "
            f"'{tensor.device}'. Please ensure that the gradient and the tensor are on the same device"
        )


def check_generator(generator: Any, device: int | None) -> None:
    """Refuse a generator of another device type. An operator could not: it is given only the C++ generator."""
    if device is None:  # it is not simulated, as meta is not
        return
    expected, found = as_device(device).type, generator.device.type
    if expected != found:
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")


def _is_misplaced(gradient: Any, tensor: Any) -> bool:
    in_backward = torch._C._current_graph_task_id() != -1  # where a gradient may not have its device yet
    return isinstance(gradient, torch.Tensor) and gradient.device != tensor.device and not in_backward


def _backward(tensor: Any, gradient: Any = None, *_args: Any, **_kwargs: Any) -> None:
    if _is_misplaced(gradient, tensor) and gradient.dim():
        raise RuntimeError(f"invalid gradient at index 0 - expected device {tensor.device} but got {gradient.device}")


def _apply(tensor: Any, *_args: Any) -> None:
    if device_of(tensor) != CPU:
        raise TypeError("apply_ is only implemented on CPU tensors")


def _tensor_split(_tensor: Any = None, indices: Any = None, *_args: Any, **_kwargs: Any) -> None:
    if isinstance(indices, torch.Tensor) and device_of(indices) != CPU:
        raise RuntimeError(
            f"tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {indices.device}"
        )


def _meshgrid(*tensors: Any, **_kwargs: Any) -> None:
    if len({device_of(tensor) for tensor in tensors_in(tensors)}) > 1:
        raise RuntimeError("meshgrid expects all tensors to have the same device")


CHECKS: dict[Any, Callable[..., None]] = {
    torch.Tensor.backward: _backward,
    torch.Tensor.apply_: _apply,
    torch.Tensor.tensor_split: _tensor_split,
    torch.tensor_split: _tensor_split,
    torch.meshgrid: _meshgrid,
}
