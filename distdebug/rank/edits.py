"""Notices code that the user has changed since this rank got it. The rank then reloads it, or says that it is old."""

import importlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, decode_source
from typing import Any

from distdebug.probes.recorder import Recorder
from distdebug.rank import shipping
from distdebug.rank.autoreload import autoreloads
from distdebug.recording.events import Notice
from distdebug.text.words import listing

_RELOAD = "run `%load_ext autoreload` and `%autoreload 2` to reload it, or job.restart() for fresh ranks"


@dataclass
class _Import:
    module: str
    modified: int
    source: bytes


class Edits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._imports: dict[str, _Import] = {}
        """The modules that the user may edit, by path."""
        self._old_objects: dict[Any, Any] = {}
        """IPython's record of the earlier versions of functions and classes, all of which a reload updates."""

    def watch_imports(self) -> None:
        get_code = SourceFileLoader.get_code

        def get_fresh_code(loader: SourceFileLoader, name: str) -> Any:
            with suppress(OSError, NotImplementedError):
                modified = os.stat(loader.path).st_mtime_ns
                self._remember(loader, name, modified)
                # Python trusts bytecode whose source has the same size and second. A relaunch is quicker than that.
                if modified >= os.stat(cache_from_source(loader.path)).st_mtime_ns:
                    return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return get_code(loader, name)

        SourceFileLoader.get_code = get_fresh_code  # type: ignore[method-assign, assignment]

    def _remember(self, loader: SourceFileLoader, name: str, modified: int) -> None:
        path, files = loader.path, self._recorder.files
        if path in self._imports:
            linecache.cache.pop(path, None)
            self._recorder.forget_source(path)
        if files.is_users(path) or files.is_editable(path):
            self._imports[path] = _Import(name, modified, loader.get_data(path))

    @contextmanager
    def checked(self, redefined: Mapping[int, str], *, autoreload: bool) -> Iterator[None]:
        """Wraps each cell. `redefined` names the definitions that the notebook has changed, by their tokens.

        The warnings come first, because the cell may hang. Those that the cell then deals with are taken back.
        """
        files, write = self._recorder.files, self._recorder.write
        modules = {}
        for path, module in list(self._edited()):
            if advice := self._reload(path, module) if autoreload or autoreloads() else _RELOAD:
                modules[path] = f"{files.label(path)} has changed, but the ranks still run the old code: {advice}."
        definitions = _old_definitions(redefined)
        for text in (*modules.values(), *definitions.values()):
            write(Notice(text))
        yield
        for path in modules.keys() - dict(self._edited() if modules else ()).keys():
            caveat = "What was made or imported from it earlier may still have the old code."
            write(Notice(f"This cell has reloaded {files.label(path)}. {caveat}", replaces=modules[path]))
        remaining = _old_definitions(redefined) if definitions else {}
        for name, before in definitions.items():
            now = remaining.get(name, f"This cell has replaced what the ranks had of the old `{name}`.")
            if now != before:
                write(Notice(now, replaces=before))

    def _reload(self, path: str, module: Any) -> str:
        """Reload a module as `%autoreload` does, which also updates its objects. Returns what went wrong."""
        from IPython.extensions.autoreload import superreload

        imported = self._imports[path]
        try:
            superreload(module, importlib.reload, self._old_objects)
        except Exception as error:
            self._imports[path] = imported
            shipping.register_source(path, decode_source(imported.source))
            return f"reloading it raised {type(error).__name__}: {error}"
        return ""

    def _edited(self) -> Iterator[tuple[str, Any]]:
        for path, imported in list(self._imports.items()):
            module = sys.modules.get(imported.module)
            with suppress(OSError):
                if module is None or os.stat(path).st_mtime_ns == imported.modified:
                    continue
                with open(path, "rb") as file:
                    is_edited = file.read() != imported.source
                if is_edited:
                    shipping.register_source(path, decode_source(imported.source))  # findings quote what runs
                    yield path, module


def _old_definitions(redefined: Mapping[int, str]) -> dict[str, str]:
    """Return a warning for each changed definition whose old code the rank's variables still lead to."""
    holders: dict[str, set[str]] = {}
    for variable, token in shipping.holders() if redefined else ():
        if token in redefined:
            holders.setdefault(redefined[token], set()).add(variable)
    return {name: _warning(name, variables) for name, variables in holders.items()}


def _warning(name: str, variables: set[str]) -> str:
    others = [f"`{variable}`" for variable in sorted(variables - {name})]
    steps = [f"job.push({name}={name}) sends the new one"] * (name in variables)
    steps += [f"make or push {listing(others)} again"] * bool(others)
    return f"The notebook has redefined `{name}`, but the ranks have the old code: {'; then '.join(steps)}."
