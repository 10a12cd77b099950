"""Sends shared tensors and multiprocessing's queues, locks and the like to ranks that are already running.

multiprocessing hands such objects only to a process that it is starting. `Handles` stands in for that process's
`Popen`, so the objects are pickled by their own reducers. The file descriptors that these ask to pass then follow the
command over the control channel: see `channel.py`.
"""

import os
import pickle
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import context, heap, managers, synchronize
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class ForkOnlyError(pickle.PicklingError):
    """A lock of the fork context has no name by which another process could open it."""


@dataclass(frozen=True)
class Descriptor:
    """Stands in a pickle for one of `Handles.descriptors`."""

    index: int


@dataclass(frozen=True)
class _Received:
    connection: Connection

    def detach(self) -> int:
        with self.connection:
            return os.dup(self.connection.fileno())


@dataclass(frozen=True)
class _Reduced:
    reduction: Any

    def __reduce__(self) -> Any:
        return self.reduction


@dataclass
class Handles:
    """What a pickle of shared objects refers to."""

    descriptors: list[Connection] = field(default_factory=list)
    """Duplicates, so that a restart works after the user has closed the originals."""
    owners: list[Any] = field(default_factory=list)
    """Objects that free a semaphore or a block of memory when they are collected. They stay with the sender."""
    _storages: dict[int, _Reduced] = field(default_factory=dict)

    def __reduce__(self) -> Any:
        return Handles, (self.descriptors,)

    # multiprocessing calls these two on the Popen of the process that it is starting.

    DupFd = Descriptor

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(Connection(os.dup(fd)))
        return len(self.descriptors) - 1

    @contextmanager
    def collecting(self) -> Iterator[None]:
        outer = context.get_spawning_popen()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            yield
        finally:
            context.set_spawning_popen(outer)

    def reduce(self, value: Any) -> Any:
        """Reduce a value as torch.multiprocessing would if it is shared. Returns NotImplemented for any other."""
        kind = type(value)
        if issubclass(kind, synchronize.SemLock) and value._semlock.name is None:
            raise ForkOnlyError("it was made for the fork start method")
        if issubclass(kind, (synchronize.SemLock, heap.BufferWrapper, managers.BaseProxy)):
            self.owners.append(value)
        if (storage := _cpu_storage(value)) is not None and storage.is_shared():
            # A tensor's own pickle expects a typed storage back, whichever kind it gave.
            torch = sys.modules["torch"]
            dtype = getattr(value, "dtype", torch.uint8)
            return torch.multiprocessing.reductions.rebuild_typed_storage, (self._share(storage), dtype)
        # The last are the ctypes objects in a Value or an Array.
        if kind in _REDUCERS and (kind in (Connection, heap.Arena) or hasattr(value, "_wrapper")):
            return _REDUCERS[kind](value)
        return NotImplemented

    def _share(self, storage: Any) -> _Reduced:
        """Reduce an untyped storage once, however many tensors are views of it."""
        if storage._cdata not in self._storages:
            if sys.modules["torch.multiprocessing"].get_sharing_strategy() == "file_system":
                # torch's own reducer counts on one receiver, and would delete the file once that had ended.
                self.owners.append(storage)
                reduction = _open_storage, storage._share_filename_cpu_()
            else:
                reduction = _REDUCERS[type(storage)](storage)
            self._storages[storage._cdata] = _Reduced(reduction)
        return self._storages[storage._cdata]

    def received(self, descriptor: Descriptor) -> _Received:
        if not (connection := self.descriptors[descriptor.index]):
            raise OSError("Too many open files to receive the shared objects: raise `ulimit -n`.")
        return _Received(connection)


def _cpu_storage(value: Any) -> Any:
    """Return the untyped storage if the value is a storage on the CPU, and otherwise None."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.UntypedStorage, torch.TypedStorage):
        return None
    storage = getattr(value, "_untyped_storage", value)
    return storage if storage.device.type == "cpu" else None


def _open_storage(manager: bytes, name: bytes, size: int) -> Any:
    return sys.modules["torch"].UntypedStorage._new_shared_filename_cpu(manager, name, size)


class _StorageSharer(cloudpickle.Pickler):
    """Uses pickle only to walk through a value."""

    def persistent_id(self, value: Any) -> str | None:
        if (storage := _cpu_storage(value)) is not None and not storage.is_shared():
            storage.share_memory_()
        is_code = isinstance(value, (type, types.FunctionType, types.ModuleType))
        is_leaf = str(type(value).__module__).startswith(("torch.storage", "multiprocessing."))
        return "skipped" if is_code or is_leaf else None


def share_tensors(value: Any) -> None:
    """Move the CPU tensors in a value to shared memory, as `torch.multiprocessing.spawn` does with its arguments."""
    with open(os.devnull, "wb") as nowhere, Handles().collecting():
        _StorageSharer(nowhere).dump(value)
