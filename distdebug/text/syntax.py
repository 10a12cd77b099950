"""Questions about the shape of the user's source. The text is parsed, never run."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from functools import lru_cache

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


@lru_cache(maxsize=32)
def parse(source: str) -> ast.Module:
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
    node: ast.AST | None = parse(source)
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


def statement_at(source: str, line: int) -> ast.stmt | None:
    return next((node for node in reversed(enclosing(source, line)) if isinstance(node, ast.stmt)), None)


def _function_at(source: str, line: int) -> ast.AST:
    functions = [node for node in ast.walk(parse(source)) if isinstance(node, ast.FunctionDef) and covers(node, line)]
    return functions[-1] if functions else parse(source)


def statements_before(source: str, line: int) -> list[ast.stmt]:
    """Those above a line in the blocks that it is in, within its function."""
    nodes = dict.fromkeys([_function_at(source, line), *enclosing(source, line)])
    blocks = (getattr(node, name, None) for node in nodes for name in ("body", "orelse"))
    inside = (block for block in blocks if isinstance(block, list) and block_covers(block, line))
    return [statement for block in inside for statement in block if (statement.end_lineno or 0) < line]


def assignment(source: str, target: str, line: int, *, before: bool = False) -> int | None:
    """The first line from `line` on that assigns to `target`, or with `before` the last one in its function."""
    scope = _function_at(source, line)
    stores = (n for n in within(scope) if isinstance(n, (ast.Name, ast.Attribute)) and isinstance(n.ctx, ast.Store))
    lines = [node.lineno for node in stores if ast.unparse(node) == target]
    return max((n for n in lines if n < line), default=None) if before else min(lines, default=None)


def loop_key(source: str, line: int) -> str | None:
    """The variable that names a mapping's entry in the innermost loop around a line.

    That is `name` in `for name, value in metrics.items()`, or in `for name in ...: metrics[name]`.
    """
    statement = statement_at(source, line)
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


@lru_cache(maxsize=32)
def lines_matching(source: str, pattern: str) -> list[int]:
    """Those on which a simple statement begins whose code, without comments, has a match."""
    simple = (node for node in ast.walk(parse(source)) if isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign)))
    return sorted(node.lineno for node in simple if re.search(pattern, ast.unparse(node)))


def free_names(node: ast.AST) -> list[str]:
    """The variables that a statement, a function or a lambda reads from the module around it."""
    try:
        tables = [symtable.symtable(ast.unparse(node), "<text>", "exec")]
    except SyntaxError:  # `nonlocal`, without the function around it
        return list(dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name)))
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return list(dict.fromkeys(each.get_name() for each in symbols if each.is_global() and each.is_referenced()))


def binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return any((alias.asname or alias.name) == name for alias in statement.names)
    if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.With)):
        stores = (node for node in within(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        return any(node.id == name for node in stores)
    return getattr(statement, "name", None) == name
