"""Finds lines in the user's recorded source.

Nothing here depends on how the user spells a name. A name means something only when it is a library's: what an
import refers to, or an attribute that the program does not define.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache

from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.text import syntax
from distdebug.text.words import shorten

_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK"}
_RANK_API = {"get_rank", "get_local_rank", "get_group_rank", "get_node_local_rank", "rank", "local_rank", "global_rank"}
_RANK_API |= {"process_index", "is_main_process", "is_local_main_process", "is_global_zero", "is_world_process_zero"}
_ASKS_FOR_RANK = re.compile(r"get_\w*rank|RANK|SLURM_")
_CONVERSIONS = {"int", "bool", "get", "getenv"}


class Statement:
    """A statement of the user's, with the names of the library functions that it calls."""

    def __init__(self, text: str, node: ast.AST) -> None:
        self.nodes = list(ast.walk(node))
        self.calls = {syntax.callee(text, each) for each in self.nodes if isinstance(each, ast.Call)}
        attributes = [each for each in self.nodes if isinstance(each, ast.Attribute)]
        self.attributes = {each.attr for each in attributes}
        self.modifies = any(
            name.endswith("_") and not name.endswith("__") and name not in syntax.own_names(text)
            for name in self.calls - {"requires_grad_"}
        )
        """Whether it calls one of torch's in-place functions."""

    def assigns(self, *names: str) -> bool:
        """Whether it assigns to an attribute or a key with one of these names, or to part of one."""
        stores = (each for each in self.nodes if isinstance(getattr(each, "ctx", None), ast.Store))
        parts = (part for store in stores for part in ast.walk(store))
        return any(getattr(part, "attr", getattr(part, "value", None)) in names for part in parts)

    def passes(self, keyword: str) -> ast.expr | None:
        """Return the value that it gives a keyword argument."""
        return next((it.value for it in self.nodes if isinstance(it, ast.keyword) and it.arg == keyword), None)


class Source:
    def __init__(self, texts: Mapping[str, str], stacks: Callable[[], Iterator[Stack]]) -> None:
        self._texts = texts
        self._stacks = stacks

    def text(self, frame: Frame) -> str:
        return self._texts.get(frame.file, "")

    def line(self, frame: Frame, number: int, width: int = 200) -> Frame:
        """Return another line of a frame's file."""
        code = "".join(self.text(frame).split("\n")[number - 1 : number]).strip()
        return Frame(frame.file, number, frame.function, shorten(code, width), user=True)

    def enclosing(self, frame: Frame) -> list[ast.AST]:
        """Return the nodes around a frame's line within its function, outermost first."""
        return syntax.enclosing(self.text(frame), frame.line)

    def statement(self, frame: Frame) -> Statement:
        return Statement(self.text(frame), syntax.statement_at(self.text(frame), frame.line) or ast.Pass())

    def search(self, stack: Stack, wanted: Callable[[Statement], object]) -> list[Frame]:
        """Return the simple statements that `wanted` accepts, in the user's files on a stack."""
        found = []
        for frame in {frame.file: frame for frame in reversed(user_frames(stack))}.values():
            text = self.text(frame)
            nodes = (node for node in syntax.simple_statements(text) if wanted(Statement(text, node)))
            found += [self.line(frame, node.lineno) for node in nodes]
        return found

    def last_assignment(self, frame: Frame, variable: str) -> list[Frame]:
        """Return the line before a frame that last gave a variable its value, if the source shows one."""
        number = syntax.assignment_before(self.text(frame), variable, frame.line)
        return [self.line(frame, number)] if number else []

    def is_conditional(self, frame: Frame) -> bool:
        return any(map(syntax.is_condition, self.enclosing(frame)))

    def reads_rank(self, frame: Frame, node: ast.AST) -> bool:
        """Whether an expression is computed from the rank, by way of any variables, attributes and functions."""
        return _is_rank(self.text(frame), node, self._rank_names)

    @cached_property
    def _rank_names(self) -> set[str]:
        """The program's own names whose values come from the rank. Scopes are ignored."""
        files = {frame.file for stack in self._stacks() for frame in user_frames(stack)}
        texts = [text for file, text in self._texts.items() if file in files or _ASKS_FOR_RANK.search(text)]
        return _names_from_rank(tuple(texts))


@lru_cache(maxsize=4)  # a hung job is diagnosed again and again
def _names_from_rank(texts: tuple[str, ...]) -> set[str]:
    flows = list(syntax.value_flows(list(texts)))
    names: set[str] = set()
    while new := {name for name, text, value in flows if name not in names and _is_rank(text, value, names)}:
        names |= new
    return names


def _is_rank(text: str, node: ast.AST, names: set[str]) -> bool:
    match node:
        case ast.Constant():
            return node.value in _RANK_VARIABLES
        case ast.Name():
            library_name = syntax.imports(text).get(node.id)
            return node.id in names or library_name in names or library_name in _RANK_API
        case ast.Attribute():
            return node.attr in names or (node.attr in _RANK_API and node.attr not in syntax.own_attributes(text))
        case ast.Call():
            parts = [node.func, *(node.args if syntax.callee(text, node) in _CONVERSIONS else ())]
        case ast.Subscript(slice=ast.Constant()):
            parts = [node.slice]
        case ast.Compare() | ast.BoolOp() | ast.BinOp() | ast.UnaryOp() | ast.IfExp():
            parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        case _:
            return False
    return any(_is_rank(text, part, names) for part in parts)
