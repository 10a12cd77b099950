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
"""On a GPU, tensors are summed together in a buffer of about this size."""
_BLOCK = 8192


class Readings(Probe):
    name = "readings"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: deque[tuple[list[Any], list[Any], Receiver]] = deque()

    def scalars(self, scalars: Sequence[Any], receive: Receiver) -> None:
        """Pass the values of some scalar tensors to `receive`. None reads as 0."""
        with unobserved():
            values = [0 if it is None else it.tolist() for it in scalars] if self.is_at_hand(scalars) else None
        if values is not None:
            receive(values)
            return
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
            at_hand = self.is_at_hand(bits)
            values = [0 if it is None else it.sum(dtype=it.dtype).tolist() for it in bits if at_hand]
        if at_hand:
            receive(values)
            return
        with unobserved():
            chunks = [chunk for group in _alike(bits) for chunk in _chunks(group, bits)]
            sums = [(block_sums if bits[it[0]].is_cuda else _sums)([bits[index] for index in it]) for it in chunks]
        count, layouts = len(bits), [(counts, 8 * vector.element_size()) for vector, counts in sums]

        def add_up(vectors: list[list[int]]) -> None:
            totals = [wrapping_totals(vector, *layout) for vector, layout in zip(vectors, layouts, strict=True)]
            receive(_in_order(count, chunks, totals))

        self._read([vector for vector, _ in sums], add_up)

    def is_at_hand(self, tensors: Sequence[Any]) -> bool:
        """Whether these can be read at once, and without overtaking an earlier reading."""
        return not self._waiting and all(each is None or each.is_cpu for each in tensors)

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


def _sums(tensors: list[Any]) -> tuple[Any, list[int]]:
    return torch.stack([each.sum(dtype=each.dtype) for each in tensors]), [1] * len(tensors)


def block_sums(tensors: list[Any]) -> tuple[Any, list[int]]:
    """Sum many tensors in a few kernels. Returns the sums of their blocks, and how many blocks each tensor has."""
    if len(tensors) == 1:
        return _sums(tensors)
    zeros = tensors[0].new_zeros(_BLOCK)
    parts = [part for each in tensors for part in (_flat(each), zeros[: -each.numel() % _BLOCK])]
    padded = torch.cat([part for part in parts if part.numel()] or parts)
    return padded.view(-1, _BLOCK).sum(1, dtype=padded.dtype), [-(-each.numel() // _BLOCK) for each in tensors]


def wrapping_totals(sums: list[int], counts: list[int], width: int) -> list[int]:
    half = 1 << width - 1
    return [(sum(sums[start:end]) + half) % (2 * half) - half for start, end in pairwise([0, *accumulate(counts)])]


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
