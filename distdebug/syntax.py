"""Questions about the shape of the user's source. The text is parsed, never run."""

import ast
import warnings
from collections.abc import Iterator
from functools import lru_cache

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


@lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module(body=[], type_ignores=[])


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0)


def block_covers(block: list[ast.stmt], line: int) -> bool:
    return any(covers(statement, line) for statement in block)


def enclosing(source: str, line: int) -> list[ast.AST]:
    """The nodes around a line within its own function, outermost first."""
    path: list[ast.AST] = []
    node: ast.AST | None = _parse(source)
    while node is not None:
        path = [] if isinstance(node, _SCOPES) else [*path, node]
        node = next((child for child in ast.iter_child_nodes(node) if covers(child, line)), None)
    return path


def within(node: ast.AST, *, into_loops: bool = True) -> Iterator[ast.AST]:
    """The nodes below `node` that belong to the same function, in source order."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _SCOPES) or (isinstance(child, LOOPS) and not into_loops):
            continue
        yield child
        yield from within(child, into_loops=into_loops)


def loop_key(source: str, line: int) -> str | None:
    """The variable that names a mapping's entry in the innermost loop around a line.

    That is `name` in `for name, value in metrics.items()`, or in `for name in ...: metrics[name]`.
    """
    statement = next((n for n in reversed(enclosing(source, line)) if isinstance(n, ast.stmt)), None)
    if statement is None:
        return None
    loops = [node for node in enclosing(source, line) if isinstance(node, LOOPS)]
    inline = [n for n in within(statement) if isinstance(n, _COMPREHENSIONS) and covers(n, line)]
    header: ast.For | ast.comprehension
    body: ast.AST
    if inline:
        header, body = inline[-1].generators[-1], inline[-1]
    elif loops and isinstance(loops[-1], ast.For):
        header = body = loops[-1]
    else:
        return None
    target = header.target.elts[0] if isinstance(header.target, ast.Tuple) else header.target
    if not isinstance(target, ast.Name):
        return None
    subscripts = {ast.unparse(node.slice) for node in ast.walk(body) if isinstance(node, ast.Subscript)}
    return target.id if target.id in subscripts or ".items()" in ast.unparse(header.iter) else None
