"""What one statement reads, binds and may change, as far as its text shows."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from distdebug.launcher.repro.history import magic
from distdebug.text import syntax

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CERTAIN = (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
ANY_NAME = "*"
"""Bound by statements that may bind any name, such as `from x import *`."""


@dataclass(frozen=True)
class Call:
    callee: tuple[str, ...]
    """The parts of the dotted name that is called. The first is empty if it does not begin with a variable."""
    arguments: frozenset[str] = frozenset()
    """The variables that are passed, whole or in part."""
    discarded: bool = False
    """Whether the result is unused, so that the call is there for its effect."""


@dataclass
class Actions:
    reads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    """The variables whose attributes or items are assigned to."""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Effects:
    now: Actions
    later: Actions
    """What the functions that the statement defines do to global variables when they are called."""
    binds: set[str]
    certain: bool
    """Whether it always binds those names, so that their earlier values no longer matter."""


@lru_cache(maxsize=2**15)
def of(statement: ast.stmt) -> Effects:
    name, line = magic(statement) or ("", "")
    if name == "%time" and (body := syntax.parse(line).body):
        return of(body[0] if len(body) == 1 else ast.If(ast.Constant(True), body, []))
    nodes = list(_run_at_once(statement))
    now, later = _actions(nodes), Actions()
    inner = [it for node in nodes if isinstance(node, (*_FUNCTIONS, ast.GeneratorExp)) for it in ast.walk(node)]
    free = set(syntax.free_names(statement))
    if inner:
        later = _actions(inner)
        declared = {name for node in inner if isinstance(node, ast.Global) for name in node.names}
        later.reads = later.reads & free | declared
        later.stores = later.stores & free | declared
        later.calls = [_among(call, free) for call in later.calls]
    binds = set(_bound(statement))
    now.reads -= _comprehension_variables(nodes) - free
    if any(call.callee in (("exec",), ("globals",)) for call in now.calls):
        binds.add(ANY_NAME)
    certain = isinstance(statement, _CERTAIN) and not (isinstance(statement, ast.AnnAssign) and not statement.value)
    return Effects(now, later, binds, certain)


def _among(call: Call, names: set[str]) -> Call:
    head = call.callee[0] if call.callee[0] in names else ""
    return Call((head, *call.callee[1:]), call.arguments & names, call.discarded)


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, without the bodies of the functions that it defines."""
    yield node
    body = node.body if isinstance(node, _FUNCTIONS) else []
    for child in ast.iter_child_nodes(node):
        if child is not body and not (isinstance(body, list) and child in body):
            yield from _run_at_once(child)


def _comprehension_variables(nodes: Iterable[ast.AST]) -> set[str]:
    targets = (node.target for node in nodes if isinstance(node, ast.comprehension))
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _actions(nodes: list[ast.AST]) -> Actions:
    actions = Actions()
    discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            actions.reads.add(node.id)
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            actions.stores.add(_root(node))
        elif isinstance(node, ast.AugAssign):
            actions.reads.add(_root(node.target))
            actions.stores.add(_root(node.target))
        elif isinstance(node, ast.Call):
            passed = (name for each in (*node.args, *node.keywords) for name in _passed(each))
            actions.calls.append(Call(_dotted(node.func), frozenset(passed), node in discarded))
        if isinstance(node, ast.ClassDef) and (node.bases or node.keywords):  # a base may keep its subclasses
            actions.calls.append(Call(("", "__init_subclass__")))
        actions.calls += (Call(_dotted(each)) for each in getattr(node, "decorator_list", ()))
    actions.stores.discard("")
    return actions


def _passed(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (ast.keyword, ast.Starred, ast.List, ast.Tuple, ast.Dict)):
        yield from (name for child in ast.iter_child_nodes(node) for name in _passed(child))
    elif root := _root(node):
        yield root


def _root(node: ast.AST) -> str:
    return _dotted(node)[0]


def _dotted(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=inner, attr=name):
            return (*_dotted(inner), name)
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _dotted(inner)
    return ("",)


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
        yield from filter(None, [getattr(node, "name", "")])
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        # `import a.b` also binds "a.b", so that a later `import a` does not take its place.
        yield from [node.asname] if node.asname else {re.sub(r"\..*", "", node.name), node.name}
    else:
        yield from (name for child in ast.iter_child_nodes(node) for name in _bound(child))
