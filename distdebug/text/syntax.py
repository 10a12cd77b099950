"""Questions about the shape of the user's source. The text is parsed, never run."""

import ast
import gc
import re
import symtable
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)
_TIMED = re.compile(r"(?m)^([ \t]*)%time +")
_for_each_source = lru_cache(maxsize=1024)
"""A diagnosis goes through all of a notebook's cells in order, so a cache that holds fewer never has a hit."""
_IPYTHON_LINE = re.compile(r"(?m)^([ \t]*)(?:(?:\w+ *= *)?(?:%%?\w|![^=]).*|\?.*|[\w.]+\?\??)$")


@_for_each_source
def parse(source: str) -> ast.Module:
    """Parse a file or a cell. A cell's magics count as `pass`, apart from the statement that `%time` runs."""
    tree = _parsed(source) or _parsed(_IPYTHON_LINE.sub(r"\1pass", _TIMED.sub(r"\1", source)))
    return tree or ast.Module(body=[], type_ignores=[])


def is_python(source: str) -> bool:
    return _parsed(source) is not None


def leading_blank_lines(source: str) -> int:
    return source[: len(source) - len(source.lstrip())].count("\n")


def keeping_lines(cell: str, transform: Callable[[str], str]) -> str:
    """Translate a cell with IPython, which drops the blank lines at its start, and put those back."""
    return "\n" * leading_blank_lines(cell) + transform(cell)


def parse_python(source: str, filename: str = "<unknown>", mode: str = "exec") -> Any:
    """Call `ast.parse`. On Python 3.11 that raises SystemError if a collection lets another thread parse meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(source, filename, mode)
    finally:
        if was_enabled:
            gc.enable()


def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return parse_python(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0)


def block_covers(block: list[ast.stmt], line: int) -> bool:
    return any(covers(statement, line) for statement in block)


def enclosing(source: str, line: int) -> list[ast.AST]:
    """Return the nodes around a line within its own function, outermost first."""
    path: list[ast.AST] = []
    node: ast.AST | None = parse(source)
    while node is not None:
        path = [] if isinstance(node, _SCOPES) else [*path, node]
        node = next((child for child in ast.iter_child_nodes(node) if covers(child, line)), None)
    return path


def within(node: ast.AST, *, into_loops: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes below `node` that belong to the same function, in source order."""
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


def decorators(source: str, line: int) -> Iterator[tuple[int, str]]:
    """Yield the line and the library's name of each decorator of the function around a line."""
    for node in getattr(_function_at(source, line), "decorator_list", ()):
        yield node.lineno, callee(source, node if isinstance(node, ast.Call) else ast.Call(node, [], []))


def statements_before(source: str, line: int) -> list[ast.stmt]:
    """Return the statements above a line in the blocks that it is in, within its function."""
    nodes = dict.fromkeys([_function_at(source, line), *enclosing(source, line)])
    blocks = (getattr(node, name, None) for node in nodes for name in ("body", "orelse"))
    inside = (block for block in blocks if isinstance(block, list) and block_covers(block, line))
    return [statement for block in inside for statement in block if (statement.end_lineno or 0) < line]


def writes(source: str, line: int) -> list[ast.Name | ast.Attribute]:
    """Return the variables and attributes that are assigned to in the function around a line."""
    nodes = within(_function_at(source, line))
    return [node for node in nodes if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store)]


def assignment_before(source: str, target: str, line: int) -> int | None:
    """Return the last line before `line`, within its function, that assigns to `target`."""
    return max((n.lineno for n in writes(source, line) if n.lineno < line and ast.unparse(n) == target), default=None)


def is_condition(node: ast.AST) -> bool:
    """Whether a node is an `if`, other than `if __name__ == "__main__"`."""
    return isinstance(node, ast.If) and not any(getattr(it, "id", "") == "__name__" for it in ast.walk(node.test))


def loop_key(source: str, line: int) -> str | None:
    """Return the variable that names a mapping's entry in the innermost loop around a line.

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


@_for_each_source
def simple_statements(source: str) -> list[ast.stmt]:
    nodes = (node for node in ast.walk(parse(source)) if isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign)))
    return sorted(nodes, key=lambda node: node.lineno)


@_for_each_source
def imports(source: str) -> dict[str, str]:
    """Map each name that `from ... import` binds to the name that it has in its own module."""
    statements = (node for node in ast.walk(parse(source)) if isinstance(node, ast.ImportFrom))
    return {alias.asname or alias.name: alias.name for node in statements for alias in node.names}


@_for_each_source
def own_names(source: str) -> set[str]:
    """Return the variables, parameters, functions and classes that a program defines itself."""
    nodes = list(ast.walk(parse(source)))
    return (
        {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        | {node.arg for node in nodes if isinstance(node, ast.arg)}
        | {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    )


@_for_each_source
def own_attributes(source: str) -> set[str]:
    """Return the attributes and methods that a program defines itself."""
    nodes = list(ast.walk(parse(source)))
    members = (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body)
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return stored | {member.name for member in members if isinstance(member, ast.FunctionDef)}


def callee(source: str, call: ast.Call) -> str:
    """Return the name of the method, imported function or built-in that is called. Empty for the user's functions."""
    if isinstance(call.func, ast.Name):
        return imports(source).get(call.func.id) or ("" if call.func.id in own_names(source) else call.func.id)
    return getattr(call.func, "attr", "")


def definition(source: str, call: ast.Call) -> ast.FunctionDef | None:
    """Return the function or method in this source that a call names."""
    functions = (node for node in ast.walk(parse(source)) if isinstance(node, ast.FunctionDef))
    return next((function for function in functions if function.name == _name(call.func)), None)


def values_of(source: str, variable: ast.expr) -> list[ast.expr | None]:
    """Return every value that a variable is given in its function, or failing that in its file.

    None stands for a value that the source does not show, such as that after `+=` or an in-place method.
    """
    name = ast.unparse(variable)
    for nodes in (list(within(_function_at(source, variable.lineno))), list(ast.walk(parse(source)))):
        known = {target: value for node in nodes if isinstance(node, ast.Assign) for target, value in _assigned(node)}
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        changed = [node.value for node in stores if isinstance(node, ast.Subscript)]
        changed += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr.endswith("_")]
        if values := [known.get(node) for node in (*stores, *changed) if ast.unparse(node) == name]:
            return values
    return []


def _assigned(statement: ast.Assign) -> Iterable[tuple[ast.AST, ast.expr]]:
    target, value = statement.targets[0], statement.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return zip(target.elts, value.elts, strict=False)
    return [(target, value)]


@_for_each_source
def _givers(source: str) -> list[ast.AST]:
    kinds = (ast.Assign, ast.Call, ast.FunctionDef, ast.ClassDef)
    return [node for node in ast.walk(parse(source)) if isinstance(node, kinds)]


def value_flows(sources: list[str]) -> Iterator[tuple[str, str, ast.AST]]:
    """Yield (name, source, expression) for each value that a variable, attribute, parameter or function result gets."""
    nodes = [(source, node) for source in sources for node in _givers(source)]
    functions = {node.name: node for _, node in nodes if isinstance(node, ast.FunctionDef)}
    members = ((node.name, it) for _, node in nodes if isinstance(node, ast.ClassDef) for it in node.body)
    functions |= {name: it for name, it in members if isinstance(it, ast.FunctionDef) and it.name == "__init__"}
    for source, node in nodes:
        pairs: Iterable[tuple[Any, Any]] = ()
        if isinstance(node, ast.Assign):
            pairs = _assigned(node)
        elif isinstance(node, ast.FunctionDef):
            pairs = [(node, it.value) for it in within(node) if isinstance(it, ast.Return) and it.value]
        elif isinstance(node, ast.Call) and (function := functions.get(_name(node.func))):
            bound = isinstance(node.func, ast.Attribute) or function.name == "__init__"
            pairs = [
                *zip(function.args.args[bound:], node.args, strict=False),
                *((it, it.value) for it in node.keywords),
            ]
        yield from ((_name(target), source, value) for target, value in pairs if _name(target))


def _name(node: ast.AST) -> str:
    return next(filter(None, (getattr(node, field, None) for field in ("id", "attr", "arg", "name"))), "")


def free_names(node: ast.AST) -> list[str]:
    """Return the variables that a statement, a function or a lambda reads from the module around it."""
    try:
        tables = [symtable.symtable(ast.unparse(node), "<text>", "exec")]
    except SyntaxError:  # `nonlocal`, without the function around it
        return list(dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name)))
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return list(dict.fromkeys(each.get_name() for each in symbols if each.is_global() and each.is_referenced()))
