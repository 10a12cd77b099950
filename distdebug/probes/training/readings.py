"""Turns the job's tensors into a few numbers, with few kernels and without ever waiting for a GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch

from distdebug.probes.base import Context, Probe
from distdebug.probes.tensors import plain, unobserved

Receiver = Callable[[list[Any]], None]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_BYTES = 32 * 2**20
"""On a GPU, tensors are summed together in a buffer of at most this size."""


class Readings(Probe):
    name = "readings"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: deque[tuple[list[Any], list[Any], Receiver]] = deque()

    def scalars(self, scalars: Sequence[Any], receive: Receiver) -> None:
        """Pass the values of some scalar tensors to `receive`. None reads as 0."""
        groups = _alike(scalars)
        with unobserved():
            vectors = [torch.stack([scalars[index] for index in group]) for group in groups]
        self._read(vectors, lambda values: receive(_in_order(len(scalars), groups, values)))

    def checksums(self, tensors: Sequence[Any], receive: Receiver) -> None:
        """Pass a checksum of each tensor to `receive`. One that cannot be read has the checksum 0.

        It is the wrapping sum of the tensor's bits, which is exact and the same in any order of addition.
        """
        with unobserved():
            bits = [_bits(tensor) for tensor in tensors]
            chunks = [chunk for group in _alike(bits) for chunk in _chunks(group, bits)]
            totals = [running_totals([bits[index] for index in chunk]) for chunk in chunks]
        widths = [8 * each.element_size() for each in totals]
        self._read(totals, lambda values: receive(_in_order(len(bits), chunks, list(map(_steps, values, widths)))))

    def _read(self, vectors: list[Any], receive: Receiver) -> None:
        """Numbers come at once from the CPU, and from a GPU once it has got that far. They keep their order."""
        with unobserved():
            copies = [each.to("cpu", non_blocking=True) if each.is_cuda else each for each in vectors]
        devices = {each.device for each in vectors if each.is_cuda}
        self._waiting.append(([torch.cuda.current_stream(it).record_event() for it in devices], copies, receive))
        self._deliver()

    def on_run_start(self, run: int) -> None:
        self._waiting.clear()

    def on_run_end(self) -> None:
        self._deliver()

    def _deliver(self) -> None:
        while self._waiting and all(event.query() for event in self._waiting[0][0]):
            _, vectors, receive = self._waiting.popleft()
            with unobserved():
                values = [vector.tolist() for vector in vectors]
            receive(values)


def running_totals(tensors: list[Any]) -> Any:
    """Return the wrapping sum of the first tensor, of the first two, and so on."""
    dtype = tensors[0].dtype
    if len(tensors) == 1 or not tensors[0].is_cuda:  # a CPU launches no kernels, and would only pay for the copy
        return torch.stack([each.sum(dtype=dtype) for each in tensors]).cumsum_(0)
    totals = torch.cat([_flat(each) for each in tensors]).cumsum_(0)
    return torch.stack([totals[end - 1] for end in accumulate(each.numel() for each in tensors)])


def _steps(totals: list[int], width: int) -> list[int]:
    half = 1 << width - 1
    return [(total - before + half) % (2 * half) - half for before, total in pairwise([0, *totals])]


def _bits(tensor: Any) -> Any:
    tensor = plain(tensor)
    return None if tensor is None or tensor.is_complex() else tensor.detach().view(_INTEGERS[tensor.element_size()])


def _flat(tensor: Any) -> Any:
    """Flatten in the order of memory, which needs no copy for a layout such as channels_last."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _alike(tensors: Sequence[Any]) -> list[list[int]]:
    """Group the positions of the tensors by device and dtype."""
    groups: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    return list(groups.values())


def _chunks(group: list[int], tensors: list[Any]) -> Iterator[list[int]]:
    chunk, size = list[int](), 0
    for index in group:
        if chunk and tensors[index].is_cuda and size + tensors[index].nbytes > _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(index)
        size += tensors[index].nbytes
    yield chunk


def _in_order(count: int, groups: list[list[int]], values: list[list[Any]]) -> list[Any]:
    by_position = dict(zip(chain(*groups), chain(*values), strict=True))
    return [by_position.get(index, 0) for index in range(count)]
