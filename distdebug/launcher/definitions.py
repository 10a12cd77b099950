"""Compares the functions and classes that were sent to the ranks with those that the notebook has now."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from distdebug.rank.shipping import is_definition, namespace

_CONSTANTS = (bool, int, float, str, bytes, type(None))


def latest(value: Any) -> Any:
    """Return the definition that has taken the place of a function or class in the notebook, or else the value."""
    if not is_definition(value):
        return value
    current: Any = namespace().get(value.__qualname__)
    is_namesake = is_definition(current) and current.__qualname__ == value.__qualname__
    return current if is_namesake and inspect.unwrap(current) is not inspect.unwrap(value) else value


def latest_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> tuple[Any, Any, Any]:
    return latest(function), list(map(latest, args)), {name: latest(it) for name, it in (kwargs or {}).items()}


def redefined(sent: Mapping[int, Any]) -> dict[str, int]:
    """Of some definitions by token, name those that the notebook now has other code for."""
    replaced = {token: old for token, old in sent.items() if latest(old) is not old}
    return {old.__qualname__: token for token, old in replaced.items() if _code(latest(old)) != _code(old)}


def _code(value: Any) -> Any:
    """Return what an edit would change, so that running an unchanged cell again does not count as one."""
    if isinstance(value, type):
        members = {name: _code(it) for name, it in vars(value).items() if not isinstance(it, type)}
        return [base.__qualname__ for base in value.__bases__], members
    if isinstance(value, property):
        return _code(value.fget)
    if isinstance(value, (tuple, list)):
        return list(map(_code, value))
    if inspect.isfunction(function := inspect.unwrap(value) if inspect.isroutine(value) else None):
        return function.__code__, _code(function.__defaults__), _code([*(function.__kwdefaults__ or {}).values()])
    return value if isinstance(value, _CONSTANTS) else type(value).__name__
