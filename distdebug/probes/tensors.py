"""Reading the job's tensors without leaving a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)
_FULL = (torch.float32, torch.float64)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide what runs inside from autograd, and from the user's and the simulator's modes."""
    had_grad = torch.is_grad_enabled()  # torch.no_grad() would take longer than all the rest
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            torch._C._set_grad_enabled(False)
            yield
        finally:
            torch._C._set_grad_enabled(had_grad)


def plain(tensor: Any) -> Any:
    """Return the local elements of a tensor, or None if there are none that can be read."""
    if type(tensor) is not torch.Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    odd = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    if odd or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    return tensor if tensor.numel() and tensor.untyped_storage().nbytes() else None


def total(tensor: Any) -> Any:
    """Return a scalar that is finite if all of a tensor's elements are."""
    tensor = plain(tensor)
    return None if tensor is None else plain_total(tensor)


def plain_total(tensor: Any) -> Any:
    dtype = tensor.dtype
    return tensor.sum(dtype=torch.float32) if dtype in HALVES else tensor.sum() if dtype in _FULL else None


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, which querying an event would break."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def tensors_in(value: Any) -> list[Any]:
    """Flatten an operator's argument: a tensor, a list of them, or a list of such lists."""
    if not isinstance(value, list):
        return [value]
    return [tensor for inner in value for tensor in inner] if value and isinstance(value[0], list) else value


def storage_id(tensor: Any) -> int:
    return torch._C._storage_id(tensor) if tensor.layout == torch.strided else 0


@cache
def device_name(device: Any) -> str:
    return str(device)


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_text(tensor: Any) -> str:
    return f"{dtype_name(tensor.dtype)}[{','.join(map(str, tensor.shape))}]"
