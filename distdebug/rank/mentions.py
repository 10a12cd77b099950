"""The values that a statement names, found without calling anything."""

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from distdebug.probes import inventory
from distdebug.probes.frames import variables
from distdebug.probes.recorder import source_of
from distdebug.text import syntax


class Mentions:
    def __init__(self, frame: FrameType, line: int) -> None:
        statement = syntax.statement_at(source_of(frame.f_code.co_filename), line)
        self.nodes = list(ast.walk(statement)) if statement else []
        self._names = {**frame.f_globals, **variables(frame)}

    def value(self, node: ast.AST) -> Any:
        """Of a variable, or a chain of attributes and constant indices on one. None if it cannot be told."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Attribute):
            return _field(self.value(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            return _field(self.value(node.value), str(node.slice.value))  # as in an nn.Sequential
        return None

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for node in self.nodes:
            if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
                yield from inventory.leaves(self.value(node), ast.unparse(node), (torch.Tensor,))


def _field(owner: Any, name: str) -> Any:
    fields = getattr(owner, "__dict__", {})
    for table in (fields, *(fields.get(table, {}) for table in ("_parameters", "_buffers", "_modules"))):
        if name in table:
            return table[name]
    children = fields.get("_modules", {})
    wrapped = next((children[key] for key in ("_fsdp_wrapped_module", "_fpw_module") if key in children), None)
    return None if wrapped is None else _field(wrapped, name)
