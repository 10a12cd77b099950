"""Tensors and samples on disk, each named by its contents, so that replicas and unchanged tensors are stored once."""

import hashlib
import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from distdebug.probes.tensors import dtype_name, unobserved
from distdebug.recording.traces import Piece


class CannotCompareError(Exception):
    """The job does something that `verify` cannot follow. The message says what."""


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, data: Any) -> str:
        path = self._folder / digest(data)
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")  # another rank may be writing the same
            draft.write_bytes(data)
            draft.replace(path)
        return path.name

    def put_tensor(self, tensor: Any, start: int | None = None) -> Piece:
        return Piece(self.put(raw(tensor)), dtype_name(tensor.dtype), tuple(tensor.shape), start)

    def load(self, blob: str) -> Any:
        return pickle.loads((self._folder / blob).read_bytes())

    def load_tensor(self, piece: Piece) -> Any:
        tensor = torch.zeros(piece.shape, dtype=getattr(torch, piece.dtype), device="cpu")
        if piece.blob:
            with (self._folder / piece.blob).open("rb") as file:
                file.readinto(raw(tensor))
        return tensor


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def on_cpu(tensor: Any) -> Any:
    with unobserved():
        return (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu()


def raw(tensor: Any) -> Any:
    """Return a tensor's bytes, with no copy if it is contiguous and on the CPU."""
    with unobserved():
        flat = on_cpu(tensor).resolve_conj().reshape(-1)
        flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy()


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Gives equal tensors equal bytes. torch's own pickle has an address, and all of the storage behind a slice."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        return _tensor, (raw(value).tobytes(), dtype_name(value.dtype), tuple(value.shape), value.device.type)


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...], device: str) -> Any:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    memoryview(raw(tensor))[:] = data
    return tensor.to(device)
