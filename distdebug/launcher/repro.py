"""Writes down what a job is given as source code, so that a repro can make it again without a pickle."""

import argparse
import ast
import builtins
import dataclasses
import datetime
import enum
import inspect
import linecache
import math
import pathlib
import sys
import textwrap
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from keyword import iskeyword
from typing import Any, Literal

from distdebug.rank import protocol as p
from distdebug.rank.shipping import namespace
from distdebug.recording.events import Recipe
from distdebug.text import syntax
from distdebug.text.words import printable

_MOST_ITEMS = 2_000
_SCALARS = (type(None), bool, int, str, bytes)
_SYNCHRONIZERS = ("Queue", "SimpleQueue", "JoinableQueue", "Event", "Lock", "RLock", "Condition")


def of_target(target: p.Target) -> Recipe | None:
    if isinstance(target, p.Function):
        return target.recipe
    if isinstance(target, p.Cell):
        return Recipe("cell", code=printable(target.source)) if target.source else None
    return target.recipe()


def of_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], kind: Literal["function", "spawn"] = "function"
) -> Recipe:
    writer = _Writer()
    name = writer.expression(function, "the function")
    positional = tuple(writer.expression(value, f"args[{index}]") for index, value in enumerate(args))
    named = {key: writer.expression(value, f"`{key}`") for key, value in kwargs.items()}
    return Recipe(kind, name, positional, named, writer.code(), tuple(writer.caveats))


def of_push(values: Mapping[str, Any]) -> Recipe:
    writer = _Writer()
    named = {key: writer.expression(value, f"`{key}`") for key, value in values.items()}
    return Recipe("push", "", (), named, writer.code(), tuple(writer.caveats))


class _Writer:
    def __init__(self) -> None:
        self.caveats: list[str] = []
        self._imports: dict[str, None] = {}
        self._statements: dict[str, None] = {}
        self._defined: set[str] = set()

    def code(self) -> str:
        return printable("\n\n".join(filter(None, ["\n".join(sorted(self._imports)), *self._statements])))

    def expression(self, value: Any, what: str) -> str:
        """Return source text for a value, and add the definitions that it needs to the code."""
        with suppress(Exception):  # the value is the user's, and the launch must go on whatever it does
            if text := self._expression(value, what):
                return printable(text)
        self.caveats.append(f"{what}, a {type(value).__name__}, has no source. None stands in for it.")
        return "None"

    def _expression(self, value: Any, what: str) -> str | None:
        if literal := self._literal(value):
            return literal
        if isinstance(value, partial):
            self._imports["import functools"] = None
            named = (f"{key}={self.expression(each, what)}" for key, each in value.keywords.items())
            positional = (self.expression(each, what) for each in (value.func, *value.args))
            return f"functools.partial({', '.join([*positional, *named])})"
        if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
            return self._function(value)
        own = value.__name__ if isinstance(value, (type, types.FunctionType)) else None
        name = own or next((key for key, each in namespace().items() if each is value and key[0] != "_"), None)
        return name if name and self._define(name, value) else None

    def _literal(self, value: Any, depth: int = 0) -> str | None:
        kind = type(value)
        if kind in _SCALARS or kind is range:
            return repr(value) if len(repr(value)) < 20 * _MOST_ITEMS else None
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind in (list, tuple, set, dict) and len(value) <= _MOST_ITEMS and depth < 5:
            parts = [self._literal(each, depth + 1) for each in (value.items() if kind is dict else value)]
            if kind is dict and all(parts):
                return "{" + ", ".join(f"{k!r}: {self._literal(v, depth + 1)}" for k, v in value.items()) + "}"
            inner = ", ".join(filter(None, parts))
            shapes: dict[type, str] = {
                list: f"[{inner}]",
                tuple: f"({inner}{',' * (len(parts) == 1)})",
                set: f"set([{inner}])",
            }
            return shapes[kind] if all(parts) else None
        if depth and isinstance(value, (type, types.FunctionType)):
            return self._name(value)
        return (self._of_library(value) or self._constructed(value, depth)) if depth < 5 else None

    def _name(self, definition: Any) -> str | None:
        name = definition.__name__
        return name if name.isidentifier() and self._define(name, definition) else None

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
            self._imports[f"import {library}"] = None
        return text

    def _constructed(self, value: Any, depth: int) -> str | None:
        """Write a record, such as a config, as a call of its class with the values that it has now."""
        kind = type(value)
        if isinstance(value, enum.Enum):
            return f"{kind.__name__}({text})" if (text := self._literal(value.value)) and self._name(kind) else None
        if kind is OrderedDict:
            return f"OrderedDict({text})" if (text := self._literal(dict(value), depth)) and self._name(kind) else None
        fields = _fields(value)
        if fields is None or not all(key.isidentifier() and not iskeyword(key) for key in fields):
            return None
        texts = {key: self._literal(each, depth + 1) for key, each in fields.items()}
        if not (all(texts.values()) and self._name(kind)):
            return None
        return f"{kind.__name__}({', '.join(f'{key}={text}' for key, text in texts.items())})"

    def _define(self, name: str, value: Any) -> bool:
        if name in self._defined:
            return True
        self._defined.add(name)
        if statement := _import_of(name, value):
            self._imports[statement] = None
        elif literal := self._literal(value):
            self._statements[f"{name} = {literal}"] = None
        elif inspect.isfunction(value) and inspect.unwrap(value).__name__ == name and (text := self._function(value)):
            self._statements[text] = None
        elif found := _statements_for(name, value):
            for source, node in found:
                self._need(node, namespace())
                self._statements[_text(source, node)] = None
            if not isinstance(value, type):
                self.caveats.append(f"`{name}` is made again by the statements that made it, so its value may differ.")
        else:
            self._defined.discard(name)
            return False
        return True

    def _function(self, function: Any) -> str | None:
        function = inspect.unwrap(function)
        code = function.__code__
        source = "".join(linecache.getlines(code.co_filename))
        for node in ast.walk(syntax.parse(source)):
            is_it = isinstance(node, (ast.FunctionDef, ast.Lambda)) and _first_line(node) == code.co_firstlineno
            if is_it and getattr(node, "name", "<lambda>") == code.co_name:
                self._need(node, {**function.__globals__, **inspect.getclosurevars(function).nonlocals})
                return ast.unparse(node) if isinstance(node, ast.Lambda) else _text(source, node)
        return None

    def _need(self, node: ast.AST, scope: Mapping[str, Any]) -> None:
        self._imports.update(dict.fromkeys(f"import {module}" for module in _submodules(node, scope)))
        for name in syntax.free_names(node):
            if (
                name in scope
                and scope[name] is not getattr(builtins, name, node)
                and not self._define(name, scope[name])
            ):
                self._defined.add(name)
                self._statements[f"{name} = {self.expression(scope[name], f'`{name}`')}"] = None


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


def _submodules(node: ast.AST, scope: Mapping[str, Any]) -> Iterator[str]:
    """Yield the submodules that code reaches through their package, which may not import them by itself."""
    paths = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute):
            head, _, rest = ast.unparse(each).partition(".")
            if isinstance(package := scope.get(head), types.ModuleType) and f"{package.__name__}.{rest}" in sys.modules:
                paths.add(f"{package.__name__}.{rest}")
    return (path for path in sorted(paths) if not any(other.startswith(f"{path}.") for other in paths))


def _import_of(name: str, value: Any) -> str | None:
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


def _sources(value: Any) -> Iterator[str]:
    """Yield the texts that may define a value, latest first: a class's file, the notebook's cells, the script."""
    for member in vars(value).values() if isinstance(value, type) else ():
        if isinstance(member, types.FunctionType):
            yield "".join(linecache.getlines(member.__code__.co_filename))
    yield from reversed(namespace().get("_ih", ()))
    yield "".join(linecache.getlines(namespace().get("__file__") or ""))


def _statements_for(name: str, value: Any) -> list[tuple[str, ast.stmt]]:
    """Find the latest statement that binds a name, and the later ones that change its value in place."""
    changes: list[tuple[str, ast.stmt]] = []
    for source in _sources(value):
        tree = syntax.parse(source)
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name]
        if classes and isinstance(value, type):
            return [(source, classes[-1])]
        for node in reversed(tree.body):
            code = ast.unparse(node)
            if syntax.binds(node, name) and name not in syntax.free_names(node):
                return [(source, node), *changes]
            if code.startswith((f"{name}.", f"{name}[", f"{name} ")):
                changes.insert(0, (source, node))
    return []


def _first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _text(source: str, node: Any) -> str:
    lines = source.split("\n")[_first_line(node) - 1 : node.end_lineno]
    text = textwrap.dedent("\n".join(lines))
    parsed = syntax.parse(text).body
    # Dedenting changes a long string, and a line may hold other statements.
    return text if len(parsed) == 1 and ast.dump(parsed[0]) == ast.dump(node) else ast.unparse(node)
