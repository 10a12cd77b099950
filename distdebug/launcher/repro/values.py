"""Writes plain data, small tensors and configs as Python source."""

import argparse
import builtins
import dataclasses
import datetime
import enum
import inspect
import math
import pathlib
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Collection
from keyword import iskeyword
from typing import Any

from distdebug.views.scrubbing import REMOVED

_MOST_ITEMS = 2_000
_MOST_VALUES = 20 * _MOST_ITEMS
_DEEPEST = 5
_SCALARS = (type(None), bool, int, str, bytes)
_SYNCHRONIZERS = ("Queue", "SimpleQueue", "JoinableQueue", "Event", "Lock", "RLock", "Condition")
_RESTORED = """def restored(kind, attributes):
    value = object.__new__(kind)
    vars(value).update(attributes)
    return value
"""


class Literal:
    """The source text of one value, which is None if the value is not plain, and what that text needs."""

    def __init__(
        self, value: Any, name_of: Callable[[Any], str | None], secrets: Collection[str], *, by_state: bool = False
    ) -> None:
        """`name_of` gives the user's variable for a class or a function. `by_state` admits any simple instance."""
        self._by_state = by_state
        self.imports: list[str] = []
        self.names: list[str] = []
        self.caveats: list[str] = []
        self._name_of = name_of
        self._secrets = secrets
        self._budget = _MOST_VALUES
        try:
            self.text = self._literal(value)
        except Exception:  # the value is the user's, and may do anything
            self.text = None

    def _literal(self, value: Any, depth: int = 0) -> str | None:
        kind = type(value)
        self._budget -= 1
        if self._budget < 0:
            raise OverflowError
        if kind is str and value in self._secrets:
            return repr(REMOVED)
        if kind in _SCALARS or kind is range:
            return repr(value) if len(repr(value)) < _MOST_VALUES else None
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, (type, types.FunctionType)):
            return self._name(value) if depth else None
        if depth >= _DEEPEST:
            return None
        if kind in (list, tuple, set, dict):
            return self._container(value, depth) if len(value) <= _MOST_ITEMS else None
        return self._of_library(value) or self._constructed(value, depth)

    def _container(self, value: Any, depth: int) -> str | None:
        kind, parts = type(value), []
        for item in value:
            texts = [self._literal(each, depth + 1) for each in ((item, value[item]) if kind is dict else (item,))]
            if not all(texts):
                return None
            parts.append(": ".join(map(str, texts)))
        inner = ", ".join(parts) + "," * (kind is tuple and len(parts) == 1)
        shapes: dict[type, str] = {list: "[{}]", tuple: "({})", dict: "{{{}}}", set: "set([{}])"}
        return shapes[kind].format(inner)

    def _name(self, definition: Any) -> str | None:
        if name := self._name_of(definition):
            self.names.append(name)
        elif statement := import_of(name := definition.__name__, definition):
            self.imports.append(statement)
        else:
            return None
        return name

    def _of_library(self, value: Any) -> str | None:
        kind, text = type(value), None
        library, name = kind.__module__.partition(".")[0], kind.__name__
        if isinstance(value, pathlib.Path):
            library, text = "pathlib", f"pathlib.Path({str(value)!r})"
        elif kind is datetime.timedelta or (library == "torch" and name in ("dtype", "Size")):
            text = repr(value)
        elif library == "torch" and name == "device":
            text = f"torch.device({str(value)!r})"
        elif library == "torch" and name == "Tensor":
            if value.is_cpu and 0 < value.numel() <= _MOST_ITEMS and not value.requires_grad:
                text = f"torch.tensor({self._literal(value.tolist())}, dtype={value.dtype})"
                text += ".share_memory_()" * value.is_shared()
        elif library == "multiprocessing" and name in (*_SYNCHRONIZERS, "Barrier"):
            parties = value.parties if name == "Barrier" else ""
            text = f'multiprocessing.get_context("spawn").{name}({parties})'
            self.caveats.append(f"A new {name} stands in for the job's, without what the notebook did to it.")
        elif library == "numpy" and 0 < getattr(value, "size", 0) <= _MOST_ITEMS and value.dtype.kind in "biuf":
            array = f"numpy.array({self._literal(value.tolist())}, dtype={value.dtype.name!r})"
            text = array if name == "ndarray" else f"{array}[()]"
        elif kind is types.BuiltinFunctionType and value.__module__ == "torch":
            library, name = "torch", value.__name__
            text = f"torch.{name}" if vars(sys.modules[library]).get(name) is value else None
        if text:
            self.imports.append(f"import {library}")
        return text

    def _constructed(self, value: Any, depth: int) -> str | None:
        """Write a record, such as a config, as a call of its class with the values that it has now."""
        kind = type(value)
        if isinstance(value, enum.Enum) or kind is OrderedDict:
            text = self._literal(value.value if isinstance(value, enum.Enum) else dict(value), depth)
            return f"{name}({text})" if text and (name := self._name(kind)) else None
        fields = _fields(value)
        if fields is None and self._by_state and _is_only_attributes(kind):
            text, name = self._literal(vars(value), depth), self._name(kind)
            self.imports.append(_RESTORED)
            return f"restored({name}, {text})" if text and name else None
        if fields is None or not all(key.isidentifier() and not iskeyword(key) for key in fields):
            return None
        texts = {key: self._literal(each, depth + 1) for key, each in fields.items()}
        if not (all(texts.values()) and (name := self._name(kind))):
            return None
        return f"{name}({', '.join(f'{key}={text}' for key, text in texts.items())})"


def _fields(value: Any) -> dict[str, Any] | None:
    """Return the keyword arguments from which the value's class makes an equal value, or None if that is unsure."""
    kind = type(value)
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        is_whole = set(inspect.signature(kind).parameters) == set(fields) == set(getattr(value, "__dict__", fields))
        return fields if is_whole else None
    return None


def _is_only_attributes(kind: type) -> bool:
    special = {"__new__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
    own = (vars(base) for base in kind.__mro__ if base.__module__ not in ("typing", "abc") and base is not object)
    return all(special.isdisjoint(members) for members in own)


def import_of(name: str, value: Any) -> str | None:
    """Return the statement that imports a value under a name, if there is one."""
    if isinstance(value, types.ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    module, own = getattr(value, "__module__", None), getattr(value, "__name__", name)
    if module == "__main__" or getattr(sys.modules.get(module or ""), own, None) is not value:
        return None
    # Import by the shortest path, which is the public one.
    parts = str(module).split(".")
    homes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    home = next(home for home in homes if vars(sys.modules.get(home, builtins)).get(own) is value or home == module)
    return f"from {home} import {own}" + (f" as {name}" if own != name else "")
