"""Checks the script, function or code that the user wants to run, and packs it for the ranks."""

import inspect
import os
import queue
import textwrap
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from distdebug.errors import UsageError
from distdebug.launcher import repro
from distdebug.rank import protocol as p
from distdebug.rank import sharing, shipping
from distdebug.text.syntax import parse_python


def target_of(target: Any, args: Any, kwargs: Any) -> tuple[p.Target, str]:
    """Return what to send to the ranks, and the name that reports give it."""
    _check_args(args)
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
    kwargs = dict(kwargs or {})
    _check_call(target, args, kwargs, "it gets only args= and kwargs=, and finds its rank with dist.get_rank()")
    call, recipe = _pack_call(target, args, kwargs), repro.of_call(target, args, kwargs)
    return p.Function(call, recipe, file=_file(target)), f"{_name(target)}()"


def spawn_target(function: Any, args: Any) -> tuple[p.Target, str]:
    """Return what `target_of` does, for a function that is called as `function(rank, *args)`."""
    _check_args(args)
    if not callable(function):
        raise UsageError(f"spawn takes a function, not {type(function).__name__!r}: use launch for a script.")
    _check_call(function, (0, *args), {}, "it gets its rank, and then args=")
    recipe = repro.of_call(function, args, {}, "spawn")
    try:
        sharing.share_tensors(args)
    except Exception as error:
        _pack_call(function, args, {})  # names the argument, if the trouble is that it cannot be pickled
        raise UsageError(f"Cannot move the tensors in args to shared memory ({error}).") from None
    return p.Function(
        _pack_call(function, args, {}), recipe, spawned=True, file=_file(function)
    ), f"{_name(function)}()"


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _file(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return code.co_filename if code else ""


def _pack_call(function: Any, args: Any, kwargs: dict[str, Any]) -> p.Shipment:
    parts = {f"args[{index}]": value for index, value in enumerate(args)}
    parts |= {f"kwargs[{key!r}]": value for key, value in kwargs.items()}
    return pack((function, tuple(args), kwargs), {**parts, **_globals_of(function), f"`{_name(function)}`": function})


def _check_args(args: Any) -> None:
    if not isinstance(args, (list, tuple)):
        raise UsageError(f"args must be a list or a tuple, such as args=({args!r},).")


def _check_call(target: Any, args: Any, kwargs: Any, advice: str) -> None:
    try:
        inspect.signature(target, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot call {_name(target)}() ({error}): {advice}.") from None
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
        advice = "make it on the ranks instead"
        if isinstance(parts.get(culprit), queue.Queue):
            advice = 'a queue.Queue is for threads, so use torch.multiprocessing.get_context("spawn").Queue()'
        if isinstance(error, sharing.ForkOnlyError):
            advice = 'make it with torch.multiprocessing.get_context("spawn"), as torch.multiprocessing.spawn needs too'
        raise UsageError(f"Cannot send {culprit} to the ranks ({error}): {advice}.") from None


def _packs(value: Any) -> bool:
    try:
        shipping.pack(value)
    except Exception:
        return False
    return True


def checked_code(source: Any, mode: str, to_python: Callable[[str], str] = str) -> str:
    """Refuse code that does not parse. `to_python` translates the magics of a `%%ranks` cell."""
    if not isinstance(source, str):
        raise UsageError(f"Give the code as a string, not as {type(source).__name__!r}.")
    source = source.strip() if mode == "eval" else textwrap.dedent(source) if _is_indented(source) else source
    try:
        parse_python(to_python(source), mode=mode)
    except (SyntaxError, ValueError) as error:
        what = "an expression" if mode == "eval" else "valid Python"
        line = f" on line {error.lineno}: {(error.text or '').strip()}" if isinstance(error, SyntaxError) else ""
        raise UsageError(f"That is not {what} ({getattr(error, 'msg', error)}){line}") from None
    return source


def _is_indented(source: str) -> bool:
    return source.lstrip("\r\n")[:1].isspace()
