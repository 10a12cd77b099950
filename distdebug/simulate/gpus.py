"""The simulated machine: its devices, the current one, and the memory held on each."""

import os
import threading
from collections import Counter
from typing import Any

import torch

from distdebug.probes import origins
from distdebug.probes.origins import Origin
from distdebug.recording.sources import SourceFiles

CPU = -1
"""The device index that stands for the CPU, as in `Tensor.get_device`."""
REAL_CPU = torch.device("cpu")
Target = tuple[int, Origin] | None
_FORKED = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
    "you must use the 'spawn' start method"
)


class _ThreadState(threading.local):
    current = 0
    target: Target = None
    """The device that the running call was told to put its result on."""
    ambient = CPU
    """The device of the running call's input, which the temporaries that C++ makes for it share."""
    in_gpu_operator = False
    """True inside an operator on GPU tensors, such as a functional collective, whose inner calls name no device."""
    in_higher_order_operator = False
    """True inside one such as flex_attention, whose Python code runs with our modes off and has to see the CPU."""
    checking = False
    """False while C++ runs by itself, as in backward, where temporaries carry no device and need no checks."""


class Allocation:
    """The GPU memory of one storage, which is given back when the storage is freed."""

    __slots__ = ("_held", "device", "nbytes")

    def __init__(self, device: int, nbytes: int) -> None:
        self.device, self.nbytes, self._held = device, 0, GPUS.held
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        if nbytes != self.nbytes:
            GPUS.reserve(self.device, nbytes - self.nbytes)
            self.nbytes = nbytes

    def __del__(self) -> None:
        self._held[self.device] -= self.nbytes

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


class Gpus:
    def configure(self, total: int, capacity: int | None, files: SourceFiles) -> None:
        self.total = total
        self.capacity = capacity
        self.files = files
        self.thread = _ThreadState()
        self.held: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()
        self._recent_peak: Counter[int] = Counter()
        self.contexts: dict[int, Origin] = {}
        """The devices that this process has used, each with its first use."""
        self._visible: list[int] | None = None
        self.forked = False
        """Whether this process was forked from one that had used a GPU."""
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def visible(self) -> list[int]:
        """List the visible devices' physical indices. As in CUDA, CUDA_VISIBLE_DEVICES is ignored once initialised."""
        if self._visible is not None:
            return self._visible
        entries = os.environ.get("CUDA_VISIBLE_DEVICES")
        if entries is None:
            return list(range(self.total))
        numbers = [int(entry) if entry.strip().isdigit() else self.total for entry in entries.split(",")]
        return numbers[: [*(number < self.total for number in numbers), False].index(False)]

    @property
    def initialized(self) -> bool:
        return self._visible is not None and not self.forked

    def _after_fork(self) -> None:
        self.forked = self._visible is not None

    def initialize(self) -> None:
        if self.forked:
            raise RuntimeError(_FORKED)
        if self._visible is None:
            if not self.visible:
                raise RuntimeError("No CUDA GPUs are available")
            self._visible = self.visible

    def touch(self, device: int, origin: Origin | None = None) -> None:
        """Note that a device is in use, which on a real GPU would create a context of some hundred MB."""
        self.initialize()
        if device not in self.contexts:
            self.contexts[device] = origin or self.here("made")

    def here(self, how: origins.How) -> Origin:
        return origins.here(how, self.files)

    def parse(self, device: Any) -> int | None:
        """Return a GPU's index, or CPU, or None for a device that is not simulated, such as meta."""
        if not isinstance(device, int):
            with torch._C.DisableTorchFunction():
                device = torch.device(device)
            if device.type != "cuda":
                return CPU if device.type == "cpu" else None
            device = self.thread.current if device.index is None else device.index
        if not 0 <= device < len(self.visible):
            raise RuntimeError(f"CUDA error: invalid device ordinal (cuda:{device}, with {len(self.visible)} visible)")
        return device

    def index(self, device: Any = None) -> int:
        """Return a GPU's index, for torch.cuda's functions, which accept no other device."""
        index = self.thread.current if device is None else self.parse(device)
        if index is None or index == CPU:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return index

    def reserve(self, device: int, nbytes: int) -> None:
        held = self.held[device]
        if self.capacity is not None and held + nbytes > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {nbytes / 2**20:.2f} MiB. Simulated GPU {device} has a total "
                f"capacity of {self.capacity / 2**20:.2f} MiB, of which {held / 2**20:.2f} MiB is allocated by PyTorch."
            )
        self.held[device] += nbytes
        self.peak[device] = max(self.peak[device], held + nbytes)
        self._recent_peak[device] = max(self._recent_peak[device], held + nbytes)

    def take_recent_peak(self, device: int) -> int:
        """Return the peak since the last call, for the timeline. `peak` is the program's to read and to reset."""
        return self._recent_peak.pop(device, 0)

    def place(self, storage: Any, device: int, origin: Origin | None) -> None:
        """Put a new storage on a device. A storage that is on a GPU already stays there."""
        if storage is None or hasattr(storage, "_distdebug_allocation") or storage.device != REAL_CPU:
            return
        if device != CPU:
            self.touch(device, origin)
            storage._distdebug_allocation = Allocation(device, storage.nbytes())
        origins.mark(storage, origin)


GPUS = Gpus()


class Calling:
    """Tells the operators of one call from Python what they cannot see. `_ThreadState` has the fields."""

    __slots__ = ("_other",)

    def __init__(self, target: Target, ambient: int, checking: bool) -> None:
        self._other = target, ambient, checking

    def _swap(self, *_: object) -> None:
        state = GPUS.thread
        before = state.target, state.ambient, state.checking
        state.target, state.ambient, state.checking = self._other
        self._other = before

    __enter__ = __exit__ = _swap


def allocation(storage: Any) -> Allocation | None:
    return getattr(storage, "_distdebug_allocation", None)


def device_of(tensor: Any) -> int:
    held = getattr(origins.storage(tensor), "_distdebug_allocation", None)
    return CPU if held is None else held.device


def as_device(index: int) -> Any:
    with torch._C.DisableTorchFunction():
        return REAL_CPU if index == CPU else torch.device("cuda", index)


def tensors_in(*values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found
