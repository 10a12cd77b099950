"""The statements that have run in the user's notebook or script, up to the call that is being made now."""

import ast
import copy
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any

from distdebug.recording.events import Excerpt
from distdebug.recording.sources import SourceFiles
from distdebug.text import syntax
from distdebug.text.syntax import parse_python
from distdebug.text.words import printable

_WRAPPER = re.compile(r"[ \t]*%%(time|capture|prun)\b.*")
"""The cell magics that run their body once, among the notebook's variables."""
_LONGEST_GAP = 12
_failed_lines: dict[tuple[int, str], int] = {}
"""Where cells have failed since distdebug was first used, by their number and text."""


@dataclass(frozen=True)
class Cell:
    """A notebook's cell, or a file."""

    label: str
    python: str
    typed: str = ""
    """The text before IPython turned its magics into Python."""

    def lines(self) -> list[str]:
        python, typed = self.python.rstrip().split("\n"), self.typed.strip().split("\n")
        if len(python) != len(typed):
            return python
        return [raw if "get_ipython()" in line else line for line, raw in zip(python, typed, strict=True)]


@dataclass(frozen=True, eq=False)
class Statement:
    cell: Cell
    node: ast.stmt
    finished: bool = True
    """False if it raised, or is still running."""

    @property
    def first_line(self) -> int:
        return min(each.lineno for each in (self.node, *getattr(self.node, "decorator_list", ())))

    @property
    def place(self) -> str:
        return f"{self.cell.label}:{self.node.lineno}"


def statements(home: dict[str, Any], frames: list[FrameType]) -> Iterator[Statement]:
    """Yield what has run in the module whose globals are `home`. `frames` are its running ones, outermost first.

    The statements of a running function count as if they stood at the top level.
    """
    modules = [frame for frame in frames if frame.f_code.co_name == "<module>"]
    cells = _notebook(home)
    if cells is None:
        cells = [(_file(home.get("__file__") or (frames[0].f_code.co_filename if frames else "")), None)]
    elif modules and not _is_running(cells, modules):  # a cell that is kept out of the history
        cells.append((_file(modules[0].f_code.co_filename), None))
    for index, (cell, failed_line) in enumerate(cells, 1):
        body = _parse(cell.python).body
        if modules and index == len(cells):
            wrapped = cell.python.startswith("# %%") and len(modules) > 1
            yield from _running(cell, body, _position(modules[1], 1) if wrapped else _position(modules[0]))
        else:
            yield from _ran(cell, body, failed_line)
    for frame in frames:
        cell = cell_of(frame.f_code.co_filename, (cell for cell, _ in cells))
        functions = (node for node in ast.walk(_parse(cell.python)) if isinstance(node, ast.FunctionDef))
        for node in functions:
            if node.name == frame.f_code.co_name and Statement(cell, node).first_line == frame.f_code.co_firstlineno:
                yield from _parameters(cell, node, frame)
                yield from _running(cell, node.body, _position(frame))


def cell_of(filename: str, known: Iterable[Cell] = ()) -> Cell:
    """Return the cell or file that code was compiled from."""
    file = _file(filename)
    return next((cell for cell in reversed(list(known)) if cell.python.strip() == file.python.strip()), file)


def text(home: dict[str, Any]) -> str:
    """Return all that the user has typed or run."""
    cells = _notebook(home) or [(_file(home.get("__file__") or ""), None)]
    return "\n".join(cell.python for cell, _ in cells)


def _shell() -> Any:
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def _file(filename: str) -> Cell:
    named = shell.compile.format_code_name(filename) if (shell := _shell()) else None
    label = named[1] if named else SourceFiles(os.getcwd(), local=False).label(filename)
    return Cell(label, "".join(linecache.getlines(filename)))


@lru_cache(maxsize=4096)
def _parse(python: str) -> ast.Module:
    """Every launch reads the whole history, and what is known of a statement is cached by its node."""
    return syntax.parse.__wrapped__(python)


def _notebook(home: dict[str, Any]) -> list[tuple[Cell, int | None]] | None:
    """Return IPython's cells, each with the line at which it failed, or None if `home` is no notebook."""
    shell = _shell()
    if shell is None or shell.user_global_ns is not home:
        return None
    history, cells = shell.history_manager, []
    errors = getattr(history, "exceptions", {})  # from IPython 9
    for number, (typed, python) in enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False)):
        first, _, body = typed.lstrip("\n").partition("\n")
        if _WRAPPER.fullmatch(first):
            python = f"# {first.strip()}\n{shell.transform_cell(body)}"
        failed = _failed_line(errors[number], number) if number in errors else None
        cells.append((Cell(f"In[{number}]", python, typed), _failed_lines.get((number, typed.strip()), failed)))
    return cells


def _note_failure(result: Any) -> None:
    """IPython 8 keeps no tracebacks, and none is kept of an error that shows itself as a message, as ours do."""
    if result and result.error_in_exec and result.info.store_history:
        frames = traceback.walk_tb(result.error_in_exec.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_name == "<module>"]
        is_wrapped = _WRAPPER.match(result.info.raw_cell.lstrip("\n")) and len(lines) > 1
        if lines:
            _failed_lines[result.execution_count, result.info.raw_cell.strip()] = (
                lines[1] + 1 if is_wrapped else lines[0]
            )


def _failed_line(error: dict[str, Any], number: int) -> int | None:
    """Read a cell's line from the traceback that IPython kept. Under `%%time`, the body's lines start one later."""
    shown = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(map(str, error["traceback"])))
    if timed := re.search(r"<timed (?:exec|eval)>:(\d+)", shown):
        outer = re.search(rf"In ?\[{number}\], line 1\b.*\n.*run_cell_magic", shown)
        if outer:
            return int(timed[1]) + 1
    found = re.search(rf"In ?\[{number}\], line (\d+)", shown)
    return int(found[1]) if found else None


def _is_running(cells: list[tuple[Cell, int | None]], modules: list[FrameType]) -> bool:
    source = _file(modules[0].f_code.co_filename).python.strip()
    last = cells[-1][0]
    return source in (last.python.strip(), _shell().transform_cell(last.typed).strip())


def _ran(cell: Cell, body: list[ast.stmt], failed_line: int | None = None) -> Iterator[Statement]:
    for node in body:
        if failed_line is None or (node.end_lineno or 0) < failed_line:
            script = re.fullmatch(r"%run +([^\s-]\S*\.py)", " ".join(magic(node)))
            file = _file(os.path.abspath(script[1])) if script else None
            yield from _ran(file, _parse(file.python).body) if file else [Statement(cell, node)]
        elif syntax.covers(node, failed_line) and not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            # An assignment that raised has bound nothing.
            value = ast.copy_location(ast.Expr(node.value), node) if isinstance(node, ast.Assign) else node
            yield Statement(cell, value, finished=False)


def magic(node: ast.AST) -> tuple[str, ...]:
    """Return the name and the arguments of the line magic that a statement is, as in ("%time", "f()")."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(name), ast.Constant(line)])):
            return f"%{name!s}", str(line)
    return ()


def _position(frame: FrameType, offset: int = 0) -> tuple[int, int]:
    """Return the line and the column at which a frame's running call ends. Before Python 3.11, the column is 0."""
    positions: Iterable[Any] = getattr(frame.f_code, "co_positions", list)()
    _, line, _, column = next(islice(positions, frame.f_lasti // 2, None), (None,) * 4)
    return (line or frame.f_lineno) + offset, column or 0


def running_call(frame: FrameType) -> ast.Call | None:
    """Return the call that a frame is making."""
    cell, offset = _file(frame.f_code.co_filename), 0
    if frame.f_code.co_filename.startswith("<timed") and (cells := _notebook(frame.f_globals)):
        cell, offset = cells[-1][0], 1
    line, column = _position(frame, offset)
    calls = [it for it in ast.walk(_parse(cell.python)) if isinstance(it, ast.Call) and syntax.covers(it, line)]
    if column:
        return next((call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column)), None)
    return next((call for call in calls if ast.unparse(call.func).endswith(("launch", "spawn", "run", "push"))), None)


def _running(cell: Cell, block: list[ast.stmt], position: tuple[int, int]) -> Iterator[Statement]:
    """Yield the statements before a position, in each of the blocks that it is in."""
    line = position[0]
    for node in block:
        if (node.end_lineno or 0, node.end_col_offset or 0) < position:
            yield from _ran(cell, [node])
        elif syntax.covers(node, line):
            if isinstance(node, syntax.LOOPS):
                yield Statement(cell, node, finished=False)
            elif isinstance(node, ast.With):
                header = copy.copy(node)
                header.body = [ast.Pass()]
                yield Statement(cell, header, finished=False)
            parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
            for inner in (getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody")):
                if inner and inner[0].lineno <= line <= inner[-1].end_lineno:
                    yield from _running(cell, inner, position)


def _parameters(cell: Cell, function: ast.FunctionDef, frame: FrameType) -> Iterator[Statement]:
    """Stand in for the call that bound a function's parameters, which cannot be run again."""
    names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    for name in (*names, *frame.f_code.co_freevars):
        if frame.f_locals.get(name) is not frame.f_globals.get(name, frame):
            node = parse_python(f"{name} = None").body[0]
            yield Statement(cell, ast.increment_lineno(node, function.lineno - 1), finished=False)


def excerpts(kept: list[tuple[Statement, str]]) -> tuple[Excerpt, ...]:
    """Put statements back on the lines that they had. One that comes with a text is replaced by that."""
    pieces: list[tuple[Cell, int, list[str]]] = []
    previous: Statement | None = None
    for statement, replacement in kept:
        cell = statement.cell
        first, lines = (statement.node.lineno, [replacement]) if replacement else _lines_of(statement)
        if previous and previous.cell is cell and _follows_on_its_line(previous.node, statement.node):
            pieces[-1][2][-1:] = [f"{pieces[-1][2][-1]}; {lines[0]}", *lines[1:]]
        else:
            end = pieces[-1][1] + len(pieces[-1][2]) if pieces and pieces[-1][0] == cell else first + 1
            if not 0 <= first - end <= _LONGEST_GAP:
                end = 1 if first <= _LONGEST_GAP else first
                pieces.append((cell, end, []))
            pieces[-1][2].extend([*_gap(cell.lines()[end - 1 : first - 1]), *lines])
        previous = statement
    return tuple(Excerpt(printable(cell.label), line, printable("\n".join(lines))) for cell, line, lines in pieces)


def _follows_on_its_line(before: ast.stmt, node: ast.stmt) -> bool:
    return before.end_lineno == node.lineno and (before.end_col_offset or 0) < node.col_offset


def _gap(lines: list[str]) -> list[str]:
    """Return what stands for the lines between two kept statements: their comments, or else a mark."""
    code = [index for index, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    return ["# (left out)" if index in code[:1] else "" if code else line.strip() for index, line in enumerate(lines)]


def _lines_of(statement: Statement) -> tuple[int, list[str]]:
    node, first = statement.node, statement.first_line
    lines = statement.cell.lines()[first - 1 : node.end_lineno]
    margin = lines[0][: node.col_offset]
    lines = [line.removeprefix(margin) for line in lines]
    parsed = syntax.parse("\n".join(lines)).body
    # Dedenting changes a long string, and a line may hold other statements.
    if magic(node) or (len(parsed) == 1 and ast.dump(parsed[0]) == ast.dump(node) and not margin.strip()):
        return first, lines
    return first, ast.unparse(node).split("\n")


if _shell():
    _shell().events.register("post_run_cell", _note_failure)
