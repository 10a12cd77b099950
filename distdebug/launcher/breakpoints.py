"""Checks the lines that the user wants to stop at, and spells each as the ranks will know it."""

import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType

from distdebug.errors import UsageError
from distdebug.options import PAUSE_KINDS
from distdebug.rank import protocol as p
from distdebug.text.words import listing

_CELL = re.compile(r"In ?\[(\d+)\]")


def resolved(
    pause_on: Iterable[str], target: p.Target | None, cells: Mapping[str, str], files: Iterable[str] = ()
) -> frozenset[str]:
    """Give each line in `pause_on` as a real path or a cell's label, a colon and a number.

    `cells` holds the text of the cells that the ranks have, and `files` the paths of the files that they have run.
    """
    return frozenset(
        it if it in PAUSE_KINDS else _place(it, target, {**cells, **_cells(target)}, files) for it in pause_on
    )


def _cells(target: p.Target | None) -> dict[str, str]:
    if isinstance(target, p.Cell):
        return {target.label: target.source}
    return dict(target.call.cells.values()) if isinstance(target, p.Function) else {}


def _place(place: str, target: p.Target | None, cells: Mapping[str, str], files: Iterable[str]) -> str:
    name, _, line = place.rpartition(":")
    name = _CELL.sub(r"In[\1]", name) or _own_file(target, line)
    if name in cells:
        _check_line(name, cells[name], int(line))
    elif _CELL.fullmatch(name):
        if isinstance(target, p.Function) and cells:  # otherwise the cell's functions may be sent later
            raise UsageError(f"The job has no code from {name}. It has {listing(sorted(cells))}.")
    else:
        path = _find(name, target, files)
        try:
            with tokenize.open(path) as file:
                _check_line(name, file.read(), int(line))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise UsageError(f"Cannot put a breakpoint in {name}: {error}.") from None
        name = path
    return f"{name}:{int(line)}"


def _own_file(target: p.Target | None, line: str) -> str:
    """Return the file or cell that a bare line number refers to."""
    if isinstance(target, p.Cell):
        return target.label
    if isinstance(target, p.Script) and not target.is_module:
        return target.path
    if isinstance(target, p.Function) and target.file:
        return target.call.cells.get(target.file, [target.file])[0]
    raise UsageError(f'Say which file line {line} is in, as in "train.py:{line}" or "In[3]:{line}".')


def _find(name: str, target: p.Target | None, files: Iterable[str]) -> str:
    beside = [os.path.dirname(target.path)] if isinstance(target, p.Script) else []
    if os.path.isfile(path := os.path.expanduser(name)):
        return os.path.realpath(path)
    ran = sorted({os.path.realpath(it) for it in files if it.endswith(os.sep + name) and os.path.isfile(it)})
    if len(ran) > 1:
        raise UsageError(f"Several files are called {name}: choose one of {listing(ran)}.")
    for path in (*ran, *(os.path.join(folder, name) for folder in (*beside, *sys.path))):
        if os.path.isfile(path):
            return os.path.realpath(path)
    raise UsageError(f"There is no file {name!r} to put a breakpoint in: give its path from {os.getcwd()}.")


def _check_line(name: str, text: str, line: int) -> None:
    try:
        lines = set(_lines_with_code(compile(text, name, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):  # a cell with IPython's syntax, or an error that the run itself will explain
        lines = set(range(1, len(text.splitlines()) + 1))
    if line not in lines:
        later = min((each for each in lines if each > line), default=None)
        advice = (
            f"The next line that has is {later}." if later else f"Its last line of code is {max(lines, default=0)}."
        )
        raise UsageError(f"Line {line} of {name} has no code to stop at. {advice}")


def _lines_with_code(code: CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lines_with_code(constant)
