"""Simulated streams and events. Every call is synchronous, so they only keep track of which stream is current."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from distdebug.probes.patches import Patches
from distdebug.simulate.cuda_api import nothing, provide
from distdebug.simulate.gpus import GPUS, as_device

_ids = itertools.count(1)


class _Partial:
    """Blames the simulator for an attribute that only the real class has."""

    _real: type

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(self._real, name):
            raise AttributeError(f"`{type(self).__name__}.{name}` cannot be simulated.")
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


class Event(_Partial):
    _real = torch.cuda.Event

    def __init__(self, *_args: Any, **_options: Any) -> None:
        self.device: Any = None
        self._recorded: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded, self.device = time.perf_counter(), (stream or _current_stream()).device

    def elapsed_time(self, end_event: "Event") -> float:
        """Return the milliseconds that the CPU took between the two events."""
        if self._recorded is None or end_event._recorded is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded - self._recorded) * 1e3

    def query(self) -> bool:
        return True

    wait = synchronize = nothing


class Stream(_Partial):
    _real = torch.cuda.Stream

    def __init__(self, device: Any = None, priority: int = 0, *, default: bool = False, **_options: Any) -> None:
        self.device_index = GPUS.index(device)
        self.device = as_device(self.device_index)
        self.priority = priority
        self.stream_id = self.cuda_stream = 0 if default else next(_ids)
        self._scopes: list[Any] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def is_capturing(self) -> bool:
        return False

    wait_event = wait_stream = synchronize = nothing

    def __enter__(self) -> "Stream":
        self._scopes.append(_stream_scope(self))
        self._scopes[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._scopes.pop().__exit__(None, None, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (other.device, other.stream_id) == (self.device, self.stream_id)

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __repr__(self) -> str:
        return f"<simulated torch.cuda.Stream device={self.device} id={self.stream_id}>"


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


_current = _Current()


def _default_stream(device: Any = None) -> Stream:
    return Stream(device, default=True)


def _current_stream(device: Any = None) -> Stream:
    return _current.streams.get(GPUS.index(device)) or _default_stream(device)


def _set_stream(stream: Stream) -> None:
    _current.streams[stream.device_index] = stream
    GPUS.thread.current = stream.device_index


@contextmanager
def _stream_scope(stream: Stream | None) -> Iterator[None]:
    stream = stream or _current_stream()
    before = _current_stream(stream.device), _current_stream()
    _set_stream(stream)
    try:
        yield
    finally:
        for earlier in before:
            _set_stream(earlier)


def _record_stream(tensor: Any, stream: Stream) -> None:
    if tensor.is_cpu and torch._C._current_graph_task_id() == -1:  # a gradient may not have its device yet
        raise NotImplementedError("record_stream needs a CUDA tensor, and this one is on the CPU")


def install(patches: Patches) -> None:
    functions = {
        "Stream": Stream,
        "Event": Event,
        "stream": _stream_scope,
        "StreamContext": _stream_scope,
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "set_stream": _set_stream,
        "is_current_stream_capturing": lambda: False,
    }
    provide(patches, functions)
    patches.replace(torch.Tensor, "record_stream", _record_stream)
    patches.replace(torch, "Stream", Stream)
    patches.replace(torch, "Event", Event)
