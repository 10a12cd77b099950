"""Notices code that the user has changed since this rank got it. The rank then reloads it, or says that it is old."""

import importlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, decode_source
from typing import Any

from distdebug.probes.recorder import Recorder
from distdebug.rank import shipping
from distdebug.rank.autoreload import autoreloads
from distdebug.recording.events import Notice

_RELOAD = "`%autoreload 2` would reload it, and job.restart() gives fresh ranks"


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

    def check(self, redefined: Mapping[str, int], *, autoreload: bool) -> None:
        """Run before each cell. `redefined` names the definitions that the notebook has replaced, with their tokens."""
        for path, module in list(self._edited()):
            advice = self._reload(path, module) if autoreload or autoreloads() else _RELOAD
            if advice:
                label = self._recorder.files.label(path)
                self._recorder.write(Notice(f"{label} has changed, but the ranks still run the old code: {advice}."))
        for name, token in redefined.items():
            if shipping.holds(name, token):
                advice = f"job.push({name}={name}) sends the new one"
                self._recorder.write(
                    Notice(f"The notebook has redefined `{name}`, but the ranks have the old code: {advice}.")
                )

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
