"""The user's own modules that a notebook imports. The ranks record theirs, but may never import these."""

import ast
import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name

from distdebug.recording.sources import SourceFiles
from distdebug.text import syntax
from distdebug.text.words import printable


@lru_cache(maxsize=1)
def _files(folder: str) -> SourceFiles:
    return SourceFiles(folder)


def is_users(module: str) -> bool:
    path = vars(sys.modules[module]).get("__file__") if module in sys.modules and module != "__main__" else None
    return isinstance(path, str) and path.endswith(".py") and _files(os.getcwd()).is_users(path)


def imported_by(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """Return the text of the modules that the code imports, directly or not, by the path to import each from."""
    found: dict[str, str] = {}
    pending = [name for node in nodes for name in _imports(node, None)]
    seen = set()
    while pending:
        if (name := pending.pop()) not in seen and is_users(name):
            module = sys.modules[name]
            linecache.checkcache(file := str(module.__file__))
            text = "".join(linecache.getlines(file))
            found[name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py")] = printable(text)
            pending += [name.rpartition(".")[0], *_imports(syntax.parse(text), module.__package__)]
        seen.add(name)
    return found


def _imports(code: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
