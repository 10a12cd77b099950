"""Finds the object that keeps a value from being pickled for a spawned process."""

import functools
import inspect
import os
import pickle
import reprlib
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, Literal

import torch

from distdebug.probes.recorder import Recorder
from distdebug.recording.events import Frame, Unpicklable

_DEEPEST = 50


class _Trial(pickle.Pickler):
    """Pickles as a spawn would, but passes over what is large or that only a spawn may pickle."""

    def persistent_id(self, value: Any) -> int | None:
        module = type(value).__module__
        passes = isinstance(value, torch.Tensor) or module.startswith("multiprocessing")
        return 0 if passes or (module == "numpy" and getattr(value, "dtype", None) != "O") else None

    def reducer_override(self, value: Any) -> Any:
        # In cells, definitions travel by value, so they are never the fault.
        travels = isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__"
        return (int, ()) if travels and not hasattr(sys.modules["__main__"], "__file__") else NotImplemented


def _pickles(value: Any) -> bool:
    with open(os.devnull, "wb") as nowhere:
        try:
            _Trial(nowhere).dump(value)
        except Exception:
            return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (type, types.FunctionType, types.ModuleType, Enum)):
        return
    if isinstance(value, Mapping):
        yield from ((f"[{reprlib.repr(key)}]", item) for key, item in value.items())
    elif isinstance(value, (list, tuple, set, frozenset)):
        labels = [f".{name}" for name in getattr(value, "_fields", ())]
        yield from zip(labels or (f"[{index}]" for index in range(len(value))), value, strict=True)
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    with suppress(Exception):  # what __getstate__ leaves out is not pickled
        if isinstance(state := value.__getstate__(), dict):
            names = list(state)
    if isinstance(value, functools.partial):
        names += ["func", "args", "keywords"]
    names += [name for name in ("__self__", "default_factory") if hasattr(value, name)]
    yield from ((f".{name}", getattr(value, name, None)) for name in names)


def find_unpicklable(values: dict[str, Any], recorder: Recorder) -> Unpicklable | None:
    """Follow the first value that cannot be pickled down to the part of it that is at fault."""
    parts: Iterator[tuple[str, Any]] = iter(values.items())
    path, trail = "", list[Any]()
    while len(trail) < _DEEPEST:
        fresh = ((step, part) for step, part in parts if not any(part is seen for seen in trail))
        culprit = next(((step, part) for step, part in fresh if not _pickles(part)), None)
        if culprit is None:
            break
        path += culprit[0]
        trail.append(culprit[1])
        parts = _parts(culprit[1])
    if not trail:
        return None
    definition = trail[-1] if isinstance(trail[-1], (type, types.FunctionType)) else type(trail[-1])
    return Unpicklable(path, _kind(definition), definition.__qualname__, _defined_at(definition, recorder))


def _kind(definition: Any) -> Literal["lambda", "local", "renamed", "resource"]:
    if definition.__name__ == "<lambda>":
        return "lambda"
    if "<locals>" in definition.__qualname__:
        return "local"
    made_in_python = isinstance(definition, types.FunctionType) or "__module__" in vars(definition)
    built_in = definition.__module__.startswith("_") and definition.__module__ != "__main__"
    return "renamed" if made_in_python and not built_in and not _pickles(definition) else "resource"


def _defined_at(definition: Any, recorder: Recorder) -> Frame | None:
    try:
        filename, line = inspect.getfile(definition), inspect.getsourcelines(definition)[1]
    except (OSError, TypeError, SyntaxError):
        return None
    return recorder.stack([(filename, line, definition.__name__)])[0]
