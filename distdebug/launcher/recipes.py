"""Writes down what a job is given as source code, so that a repro can make it again without a pickle."""

import ast
import builtins
import inspect
import linecache
import math
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distdebug import syntax
from distdebug.rank import protocol as p
from distdebug.rank.shipping import namespace
from distdebug.recording.events import Recipe
from distdebug.words import printable

_MOST_ITEMS = 2_000
_SCALARS = (type(None), bool, int, str, bytes)


def of_target(target: p.Target) -> Recipe | None:
    if isinstance(target, p.Function):
        return target.recipe
    if isinstance(target, p.Cell):
        return Recipe("cell", code=printable(target.source)) if target.source else None
    return target.recipe()


def of_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recipe:
    writer = _Writer()
    name = writer.expression(function, "the function")
    positional = tuple(writer.expression(value, f"args[{index}]") for index, value in enumerate(args))
    named = {key: writer.expression(value, f"`{key}`") for key, value in kwargs.items()}
    return Recipe("function", name, positional, named, writer.code(), tuple(writer.caveats))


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
        """Source text for a value, whose definitions are added to the code."""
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
        if kind.__module__ == "torch" and kind.__name__ in ("dtype", "Tensor"):
            self._imports["import torch"] = None
            if kind.__name__ == "dtype":
                return str(value)
            if value.is_cpu and 0 < value.numel() <= _MOST_ITEMS and not value.requires_grad:
                return f"torch.tensor({self._literal(value.tolist())}, dtype={value.dtype})"
        return None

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
        for name in syntax.free_names(node):
            if (
                name in scope
                and scope[name] is not getattr(builtins, name, node)
                and not self._define(name, scope[name])
            ):
                self._defined.add(name)
                self._statements[f"{name} = {self.expression(scope[name], f'`{name}`')}"] = None


def _import_of(name: str, value: Any) -> str | None:
    if isinstance(value, types.ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    module, own = getattr(value, "__module__", None), getattr(value, "__name__", name)
    if module == "__main__" or getattr(sys.modules.get(module or ""), own, None) is not value:
        return None
    # By its shortest path, which is the public one.
    parts = str(module).split(".")
    homes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    home = next(home for home in homes if vars(sys.modules.get(home, builtins)).get(own) is value or home == module)
    return f"from {home} import {own}" + (f" as {name}" if own != name else "")


def _sources(value: Any) -> Iterator[str]:
    """The texts that may define a value, latest first: a class's own file, the notebook's cells, or the script."""
    for member in vars(value).values() if isinstance(value, type) else ():
        if isinstance(member, types.FunctionType):
            yield "".join(linecache.getlines(member.__code__.co_filename))
    yield from reversed(namespace().get("_ih", ()))
    yield "".join(linecache.getlines(namespace().get("__file__") or ""))


def _statements_for(name: str, value: Any) -> list[tuple[str, ast.stmt]]:
    """The latest statement that binds a name, and those after it that change its value in place."""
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
