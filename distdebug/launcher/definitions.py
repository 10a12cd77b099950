"""Compares the functions and classes that were sent to the ranks with those that the notebook has now."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from distdebug.rank.shipping import is_definition, namespace

_CONSTANTS = (bool, int, float, complex, str, bytes, range, type(None))
_TORCH_CONSTANTS = ("dtype", "device")
_BOOKKEEPING = ("__slotnames__", "__annotations__", "__firstlineno__")
"""Python adds these to a class by itself, some only when they are first needed."""
_DEEPEST = 6
_MOST_ITEMS = 100


class Sent(NamedTuple):
    """A function or class, and its code at the time that it was sent."""

    definition: Any
    code: Any


def latest(value: Any) -> Any:
    """Return the definition that has taken the place of a function or class in the notebook, or else the value."""
    if not is_definition(value):
        return value
    current: Any = namespace().get(value.__qualname__)
    is_namesake = is_definition(current) and current.__qualname__ == value.__qualname__
    return current if is_namesake and inspect.unwrap(current) is not inspect.unwrap(value) else value


def latest_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> tuple[Any, Any, Any]:
    return latest(function), list(map(latest, args)), {name: latest(it) for name, it in (kwargs or {}).items()}


def as_sent(definitions: Mapping[int, Any]) -> dict[int, Sent]:
    return {token: Sent(definition, _code(definition)) for token, definition in definitions.items()}


def changed(sent: Mapping[int, Sent]) -> dict[int, str]:
    """Of some definitions by token, name those that the notebook now has other code for."""
    return {token: old.__qualname__ for token, (old, code) in sent.items() if _code(latest(old)) != code}


def _code(value: Any, depth: int = 0, owner: str = "") -> Any:
    """Return what an edit would change, so that running an unchanged cell again does not count as one."""
    kind = type(value)
    if kind in _CONSTANTS or (kind.__module__ == "torch" and kind.__name__ in _TORCH_CONSTANTS):
        return repr(value) if kind is float else value  # NaN differs from itself
    if depth > _DEEPEST:
        return None
    if isinstance(value, type):
        name = value.__qualname__
        if depth and not name.startswith(f"{owner}."):  # a class from elsewhere is compared by itself
            return name
        members = {key: _code(it, depth + 1, name) for key, it in vars(value).items() if key not in _BOOKKEEPING}
        return [base.__qualname__ for base in value.__bases__], members
    if isinstance(value, property):
        return _code((value.fget, value.fset), depth + 1)
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else value
        return len(value), [_code(item, depth + 1) for item in islice(items, _MOST_ITEMS)]
    if inspect.isfunction(function := inspect.unwrap(value) if inspect.isroutine(value) else None):
        return function.__code__, _code(function.__defaults__, depth + 1), _code(function.__kwdefaults__, depth + 1)
    return kind.__name__
