"""Small numbers computed from the job's tensors, without waiting for a GPU and without leaving a trace."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)


def is_due(number: int, every_step: bool) -> bool:
    """By count alone, so that all ranks choose the same steps without a word."""
    return every_step or number <= 10 or number % (4 if number <= 64 else 16) == 0


@contextmanager
def unobserved() -> Iterator[None]:
    """Hidden from autograd and from modes, the user's and the simulator's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def plain(tensor: Any) -> Any:
    """The local elements of a tensor, or None if there are none that can be read."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    odd = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    if odd or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    return tensor if tensor.numel() and tensor.untyped_storage().nbytes() else None


def checksum(tensor: Any) -> Any:
    """The wrapping sum of its bits: exact, and the same in whatever order it is added up."""
    tensor = plain(tensor)
    if tensor is None or tensor.is_complex():
        return None
    integers = _INTEGERS[tensor.element_size()]
    return tensor.detach().view(integers).sum(dtype=integers)


def total(tensor: Any) -> Any:
    """A number that is finite if all its elements are."""
    tensor = plain(tensor)
    if tensor is None or tensor.dtype not in _FLOATS:
        return None
    return tensor.sum(dtype=torch.float32 if tensor.dtype in _HALVES else None)


def is_capturing() -> bool:
    """Work that is queued now becomes part of a CUDA graph, and querying an event would break it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Readings:
    """Hands scalar tensors over as numbers: at once from the CPU, and from a GPU when it has got that far."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[Any], list[Any], Callable[[list[Any]], None]]] = deque()

    def ask(self, scalars: Sequence[Any], receive: Callable[[list[Any]], None]) -> None:
        """A None among the scalars reads as 0."""
        devices = {scalar.device for scalar in scalars if scalar is not None and scalar.is_cuda}
        if not devices and not self._waiting:
            receive(_numbers(scalars))
            return
        with unobserved():
            copies = [None if each is None else each.to("cpu", non_blocking=each.is_cuda) for each in scalars]
        markers = [torch.cuda.current_stream(device).record_event() for device in devices]
        self._waiting.append((markers, copies, receive))
        self.deliver()

    def deliver(self) -> None:
        while self._waiting and all(marker.query() for marker in self._waiting[0][0]):
            _, copies, receive = self._waiting.popleft()
            receive(_numbers(copies))

    def clear(self) -> None:
        self._waiting.clear()


def _numbers(scalars: Sequence[Any]) -> list[Any]:
    with unobserved():
        return [0 if scalar is None else scalar.item() for scalar in scalars]
