"""The expression that a frame is running, and the values that it names, found without calling anything."""

import ast
import builtins
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import executing
import torch

from distdebug.probes import inventory
from distdebug.probes.frames import variables
from distdebug.probes.wrappers import hidden_attributes


class Expression:
    def __init__(self, where: FrameType | TracebackType) -> None:
        """A frame stands for what it is running now, and a traceback's entry for what it ran when it raised."""
        found = executing.Source.executing(where)
        self.frame: FrameType = found.frame
        self.line: int = where.tb_lineno if isinstance(where, TracebackType) else where.f_lineno
        self.node: ast.AST | None = found.node
        """None for an instruction that is no expression, such as the test of an `if`."""
        whole = [found.node] if found.node else [getattr(each, "test", each) for each in found.statements or ()]
        self.nodes = [node for each in whole for node in ast.walk(each)]
        self._names = {**vars(builtins), **self.frame.f_globals, **variables(self.frame)}

    def value(self, node: ast.AST) -> Any:
        """Return the value of a variable, or of attributes and constant indices on one. None if it cannot be told."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Attribute):
            return _field(self.value(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            return _field(self.value(node.value), str(node.slice.value))  # as in an nn.Sequential
        return None

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yield the tensors that the expression names, each with the text that names it."""
        for node in self.nodes:
            if isinstance(node, (ast.Name, ast.Attribute)):
                yield from inventory.leaves(self.value(node), ast.unparse(node), (torch.Tensor,))


def _field(owner: Any, name: str) -> Any:
    fields = getattr(owner, "__dict__", {})
    for table in (fields, *(fields.get(table, {}) for table in ("_parameters", "_buffers", "_modules"))):
        if name in table:
            return table[name]
    children = fields.get("_modules", {}) if isinstance(owner, torch.nn.Module) else {}
    return next((_field(children[key], name) for key in hidden_attributes() & children.keys()), None)
