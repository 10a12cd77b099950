"""Finds in the source the line that assigned a tensor, where no other line can have.

Real GPUs leave no trace of where most tensors were made, and a line that may not have run is worse than none.
"""

import ast
from collections.abc import Mapping

from distdebug.text import syntax


def of_variable(source: str, name: str, line: int) -> int | None:
    """Return the line that gave a variable the value which it has on another line."""
    writes = [node.lineno for node in syntax.writes(source, line) if isinstance(node, ast.Name) and node.id == name]
    loops = [node for node in syntax.enclosing(source, line) if isinstance(node, syntax.LOOPS)]
    last = max((each for each in writes if each < line), default=0)
    assignments = (it for it in syntax.statements_before(source, line) if isinstance(it, (ast.Assign, ast.AnnAssign)))
    always_runs = any(syntax.covers(it, last) for it in assignments) or any(loop.lineno == last for loop in loops)
    comes_round = any(syntax.covers(loop, each) for loop in loops if loop.lineno > last for each in writes)
    shares_the_line = line in writes and sum(it.lineno == line for it in syntax.simple_statements(source)) > 1
    return last if always_runs and not (comes_round or shares_the_line) else None


def of_attribute(sources: Mapping[str, str], name: str) -> tuple[str, int] | None:
    """Return the only line of some files that sets an attribute of this name, to something other than a constant."""
    found = {
        (file, node.lineno)
        for file, source in sources.items()
        for statement in ast.walk(syntax.parse(source))
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and not isinstance(statement.value, ast.Constant | None)
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == name
    }
    return found.pop() if len(found) == 1 else None
