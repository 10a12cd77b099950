"""Writes a note when a script meets a difference between distdebug's ranks and torchrun's that could hide a bug."""

import os
import re
import site
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev
from distdebug.text.words import printable

_READ_AT_IMPORT = re.compile(
    r"G?OMP_\w+|KMP_(AFFINITY|BLOCKTIME)|(MKL|OPENBLAS)_NUM_THREADS|MKL_CBWR|"
    r"TORCH_(LOGS|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|COMPILE_DISABLE)|TORCHDYNAMO_(VERBOSE|SUPPRESS_ERRORS)"
)
_SET_TOO_LATE = (
    "The script sets {name} before it imports torch. That had no effect here, because distdebug's ranks start with "
    "torch imported. Set it with env= or in the shell."
)
_BORROWED = (
    "The script imported `{name}` from a folder that is on sys.path only because distdebug passed on its caller's. "
    "Under torchrun, that import needs the folder in PYTHONPATH."
)


@contextmanager
def noted(recorder: Recorder, own_path: list[str]) -> Iterator[None]:
    """Watch a script while it runs. `own_path` holds the folders that torchrun would put on its `sys.path` too."""
    preloaded, initial = set(sys.modules) - {"__main__"}, dict(os.environ)
    borrowed = _mark_borrowed_folders(own_path)

    def note(text: str, name: str) -> None:
        recorder.write(ev.Notice(text.format(name=printable(name))))

    def putenv(original: Callable[..., None], key: Any, value: Any) -> None:
        original(key, value)
        name = os.fsdecode(key)
        changed = _READ_AT_IMPORT.fullmatch(name) and os.fsdecode(value) != initial.get(name)
        # After the script's own import of torch, it is just as late under torchrun.
        if changed and not any(_uses_torch(names) for _, names in _imported_since(preloaded)):
            note(_SET_TOO_LATE, name)

    with Patches() as patches:
        patches.wrap(os, "putenv", putenv)
        try:
            yield
        finally:
            with suppress(Exception):  # sys.modules may hold anything, and the job's own ending must get through
                if names := _found_only_in(borrowed, preloaded):
                    note(_BORROWED, min(names))


def _imported_since(preloaded: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the globals of each module that the script has imported, and of the script itself."""
    for name, module in sys.modules.copy().items():
        if name not in preloaded and issubclass(type(module), types.ModuleType):
            yield name, object.__getattribute__(module, "__dict__")  # a lazy module imports when asked for anything


def _uses_torch(names: dict[str, Any]) -> bool:
    for value in list(names.values()):
        definition = value if issubclass(type(value), (type, types.FunctionType)) else type(value)
        home = getattr(value, "__name__", "") if definition is types.ModuleType else definition.__module__
        if str(home).partition(".")[0] == "torch":
            return True
    return False


def _mark_borrowed_folders(own_path: list[str]) -> set[str]:
    """Find the entries of `sys.path` that a new Python would not have, and return them.

    Each gets a trailing slash, so that a script which adds a folder `if folder not in sys.path` still adds it.
    """
    own = {os.path.realpath(folder) for folder in (*own_path, *_site_folders())}
    standard = os.path.dirname(os.path.dirname(os.__file__))
    borrowed = set()
    for index, folder in enumerate(sys.path):
        if folder and os.path.realpath(folder) not in own and not str(folder).startswith(standard):
            sys.path[index] = os.path.join(folder, "")
            borrowed.add(sys.path[index])
    return borrowed


def _site_folders() -> Iterator[str]:
    """Yield the site-packages folders, and those that their .pth files add, as for an editable install."""
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        yield folder
        for file in Path(folder).glob("*.pth"):
            with suppress(OSError, ValueError):
                yield from (os.path.join(folder, line) for line in file.read_text().splitlines())


def _found_only_in(borrowed: set[str], preloaded: set[str]) -> list[str]:
    """Return the top-level modules that came from a borrowed folder which the script did not also add itself."""
    added = {os.path.realpath(folder) for folder in sys.path if isinstance(folder, str) and folder not in borrowed}
    folders = {os.path.realpath(folder) for folder in borrowed} - added
    found = []
    for name, names in _imported_since(preloaded):
        if folders and name.isidentifier() and name != "__main__":
            places = names.get("__path__") or [names.get("__file__")]
            if all(isinstance(place, str) and os.path.realpath(os.path.dirname(place)) in folders for place in places):
                found.append(name)
    return found
