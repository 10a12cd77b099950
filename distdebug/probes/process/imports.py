"""Records the source of the user's own modules, and the versions of the rest, for a repro."""

import os
import sys
from typing import Any

from distdebug.probes.base import Context, Probe
from distdebug.recording import events as ev

_MOST_MODULES = 500


class Imports(Probe):
    name = "imports"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: set[str] = set()
        self._libraries: set[str] = set()
        self._count = 0
        self._recorded = 0

    def on_run_end(self) -> None:
        self.on_tick()

    def on_tick(self) -> None:
        """Rank 0 records the imports for all. The others record only the files that are on their stacks."""
        if self.recorder.rank or len(sys.modules) == self._count:
            return
        loaded = sys.modules.copy()
        self._count = len(loaded)
        files, modules, versions = self.recorder.files, {}, {}
        for name in sorted(loaded.keys() - self._seen - {"__main__", "__mp_main__"}):
            if name.partition(".")[0] in self._libraries:  # there are thousands, and each touched is a page copied
                continue
            # A lazy module would import on being asked for anything.
            fields = object.__getattribute__(loaded[name], "__dict__") if isinstance(loaded[name], type(sys)) else {}
            path: Any = fields.get("__file__")
            if "." not in name and isinstance(version := fields.get("__version__"), str):
                versions[name] = str(version)
            if "." not in name and isinstance(path, str) and not files.is_users(path):
                self._libraries.add(name)
            is_source = isinstance(path, str) and path.endswith(".py") and self._recorded < _MOST_MODULES
            if is_source and files.is_users(path) and os.path.isfile(path):
                self._recorded += 1
                self.recorder.stack([(path, 0, "")])
                modules[name] = files.label(path)
        self._seen.update(loaded)
        self.recorder.write(ev.Imported(modules, versions))
