"""Runs the three kinds of user code: a script, a function and a cell."""

import ast
import atexit
import builtins
import gc
import io
import multiprocessing
import os
import runpy
import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from typing import Any

from distdebug.probes.recorder import Recorder
from distdebug.rank import shipping
from distdebug.rank.protocol import Cell, Function, News, Script, Shipment
from distdebug.recording.sources import SourceFiles
from distdebug.text.syntax import parse_python


def new_main_module() -> None:
    module = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    vars(builtins)["display"] = _display  # a notebook's functions expect it
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module


def _display(*values: Any, **options: Any) -> Any:
    return import_module("IPython.display").display(*values, **options)


def script_path(script: Script) -> list[str]:
    """Return the folders that Python would put first on the script's `sys.path`."""
    home = os.getcwd() if script.is_module else os.path.dirname(os.path.realpath(script.path))
    return [home, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]


def run_script(script: Script, files: SourceFiles, recorder: Recorder | None = None) -> None:
    sys.argv = [script.path, *script.args]
    sys.path[:] = dict.fromkeys(filter(None, [*script_path(script), *sys.path]))
    if script.is_module:
        spec = find_spec(script.path.partition(".")[0])
        if spec is not None:
            files.claim(*(spec.submodule_search_locations or [spec.origin or os.getcwd()]))
        runpy._run_module_as_main(script.path)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(script.path)
    files.claim(path)
    if recorder:
        recorder.stack([(path, 0, "")])  # records its source, whatever it goes on to do
    shipping.namespace().update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as file:  # as bytes, so that a BOM or a coding line is honoured
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, shipping.namespace())


def receive(shipment: Shipment, files: SourceFiles) -> Any:
    files.labels.update({filename: label for filename, (label, _) in shipment.cells.items()})
    return shipping.unpack(shipment)


def run_function(target: Function, files: SourceFiles, rank: int) -> Any:
    function, args, kwargs = receive(target.call, files)
    if (code := getattr(function, "__code__", None)) and files.is_editable(code.co_filename):
        files.claim(code.co_filename)
    if target.spawned:
        # torch.multiprocessing.spawn's children inherit its start method, so their DataLoaders pickle the dataset.
        multiprocessing.set_start_method("spawn", force=True)
        args = (rank, *args)
    return function(*args, **kwargs)


def run_cell(cell: Cell, files: SourceFiles, send: Callable[[News], None]) -> Any:
    """Run a cell, and return the value of its last expression."""
    filename = f"<{cell.label}>"
    files.labels[filename] = cell.label
    shipping.register_source(filename, cell.source)
    if cell.ipython:
        from distdebug.rank.shell import rank_shell  # here, because other ranks need no IPython

        return rank_shell(send).run(cell.source, filename)
    tree = parse_python(cell.source, filename)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or cell.source.rstrip().endswith(";"):
        exec(compile(tree, filename, "exec", dont_inherit=True), shipping.namespace())
        return None
    tree.body.pop()
    exec(compile(tree, filename, "exec", dont_inherit=True), shipping.namespace())
    return eval(compile(ast.Expression(last.value), filename, "eval", dont_inherit=True), shipping.namespace())


def spare_library_finalizers(prefix: str = "") -> None:
    """torch unregisters its operators at exit, and so would `end_program`, in a rank that may be used again.

    Only the finalizers from modules whose names begin with `prefix` are spared.
    """
    for finalizer, details in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if (getattr(details.func, "__module__", None) or "").startswith(prefix):
            finalizer.atexit = False


def end_program() -> None:
    """Do what Python does at exit, but keep the process, and its variables, for inspection."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_files()


def flush_files() -> None:
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
