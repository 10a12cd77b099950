"""Checks the script, function or code that the user wants to run, and packs it for the ranks."""

import ast
import inspect
import os
import textwrap
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from distdebug.errors import UsageError
from distdebug.launcher import repro
from distdebug.rank import protocol as p
from distdebug.rank import shipping


def target_of(target: Any, args: Any, kwargs: Any) -> tuple[p.Target, str]:
    """Return what to send to the ranks, and the name that reports give it."""
    if not isinstance(args, (list, tuple)):
        raise UsageError(f"args must be a list or a tuple, such as args=({args!r},).")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    if isinstance(target, (str, os.PathLike)):
        path = os.path.expanduser(os.fspath(target))
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            raise UsageError(f"There is no script to read at {os.path.abspath(path)}.")
        if kwargs:
            raise UsageError("A script takes its arguments in args=, not in kwargs=.")
        return p.Script(path, tuple(map(str, args))), path
    if not callable(target):
        raise UsageError(f"The target must be a function or a script's path, not {type(target).__name__!r}.")
    name = getattr(target, "__name__", type(target).__name__)
    _check_call(name, target, args, kwargs or {})
    parts = {f"args[{index}]": value for index, value in enumerate(args)}
    parts |= {f"kwargs[{key!r}]": value for key, value in (kwargs or {}).items()}
    call = pack((target, tuple(args), dict(kwargs or {})), {**parts, **_globals_of(target), f"`{name}`": target})
    return p.Function(call, repro.of_call(target, args, kwargs or {})), f"{name}()"


def _check_call(name: str, target: Any, args: Any, kwargs: Any) -> None:
    try:
        inspect.signature(target, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        advice = "it gets only args= and kwargs=, and finds its rank with dist.get_rank()"
        raise UsageError(f"Cannot call {name}() ({error}): {advice}.") from None
    except ValueError:  # some built-ins have no signature
        pass


def module_target(name: str, args: Iterable[str]) -> p.Script:
    package = name.partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise UsageError(f"There is no module named {name!r}.")
    return p.Script(name, tuple(args), is_module=True)


def _globals_of(function: Any) -> dict[str, Any]:
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    known = getattr(function, "__globals__", {})
    return {f"the global `{name}`": known[name] for name in names if name in known}


def pack(value: Any, parts: Mapping[str, Any]) -> p.Shipment:
    """Pickle a value. If that fails, the error names the first of `parts` that cannot be pickled."""
    try:
        return shipping.pack(value)
    except Exception as error:
        culprit = next((name for name, part in parts.items() if not _packs(part)), "the value")
        raise UsageError(f"Cannot send {culprit} to the ranks ({error}): make it on the ranks instead.") from None


def _packs(value: Any) -> bool:
    try:
        shipping.pack(value)
    except Exception:
        return False
    return True


def checked_code(source: Any, mode: str) -> str:
    if not isinstance(source, str):
        raise UsageError(f"Give the code as a string, not as {type(source).__name__!r}.")
    source = source.strip() if mode == "eval" else textwrap.dedent(source) if _is_indented(source) else source
    try:
        ast.parse(source, mode=mode)
    except (SyntaxError, ValueError) as error:
        what = "an expression" if mode == "eval" else "valid Python"
        line = f" on line {error.lineno}: {(error.text or '').strip()}" if isinstance(error, SyntaxError) else ""
        raise UsageError(f"That is not {what} ({getattr(error, 'msg', error)}){line}") from None
    return source


def _is_indented(source: str) -> bool:
    return source.lstrip("\r\n")[:1].isspace()
