"""Tells the user's code from libraries, and turns file names and printed tracebacks into frames."""

import glob
import json
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from urllib.parse import unquote, urlparse

from distdebug.recording.events import Frame, Stack
from distdebug.text.words import printable, shorten

OWN_CODE = str(Path(__file__).parents[1]) + os.sep
LIBRARIES = "DISTDEBUG_LIBRARIES"
"""The variable that carries the option `libraries` to the ranks."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\d+)/")
_GENERATED = re.compile(r"/torchinductor_[^/]*/")
_TORCH = re.compile(r"(.*/torch/)(?:distributed/distributed_c10d|nn/modules/module|autograd/graph)\.py")
_OWN_ELSEWHERE = re.compile(r"^.*/distdebug/(?=(?:rank|probes|simulate|cli)/|__main__\.py)")
_TRACEBACK_LINE = re.compile(r'^\s*File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)

_FRAMEWORKS = ("torch", "fairscale", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning")
"""These are libraries even to a script that sits in a clone of them, as their own examples do."""

Position = tuple[str, int, str]
"""A frame's file name, line and function."""


class SourceFiles:
    """Knows what to call each source file of a job, and which files are the user's."""

    def __init__(self, root: str, *, local: bool = True, libraries: str = "") -> None:
        """Unless they are `local`, the files are another machine's, and none is opened."""
        marked = filter(None, (libraries or os.environ.get(LIBRARIES, "")).split(os.pathsep))
        paths = (os.path.normpath(os.path.join(root, path)) for path in marked)
        self._marked = tuple(path if path.endswith(".py") else os.path.join(path, "") for path in paths)
        self._local = local
        self._root = os.path.join(root, "")
        self._libraries: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        """The names of notebook cells, by the file name that they were compiled under."""
        self.texts: Mapping[str, str] = {}
        """The source as the ranks read it, by label, for a process that has not read it itself."""
        self.on_claim: Callable[[tuple[str, ...]], None] = lambda paths: None
        self.claim()

    def claim(self, *paths: str) -> None:
        """Count the job's script or package as the user's code wherever it is installed, with its project."""
        self.user_paths = paths
        self.on_claim(paths)
        if self._local:
            own = [self._root, *paths]
            self._libraries = {
                **{home: home for home in _editable_projects() if not any(_same_project(home, it) for it in own)},
                **{home: _parent(home) for home in _framework_folders()},
            }

    def is_editable(self, filename: str) -> bool:
        """Whether a file belongs to a project that was installed with `pip install -e`, and not to a venv inside it."""
        is_library = filename.startswith((OWN_CODE, *_framework_folders())) or _INSTALLED.match(filename)
        return filename.startswith((*_editable_projects(),)) and not is_library

    def find_torch(self, filenames: Iterable[str]) -> None:
        """Learn from another process's frames where its torch is, which may be a clone."""
        self._libraries |= {match[1]: _parent(match[1]) for match in filter(None, map(_TORCH.fullmatch, filenames))}

    def is_users(self, filename: str) -> bool:
        if filename.startswith(self._marked) and filename not in self.user_paths:
            return False
        if filename in self.labels or filename.startswith(self.user_paths):
            return True
        library = filename.startswith(("<", OWN_CODE, _STANDARD_LIBRARY, *self._libraries))
        return not (library or _INSTALLED.match(filename) or _GENERATED.search(filename) or self._site_of(filename))

    def _site_of(self, filename: str) -> str:
        """Return the folder that a file's package was installed in, as by `pip install --target`, or else ""."""
        return _site_of(filename) if self._local else ""

    def is_users_frame(self, frame: FrameType) -> bool:
        return self.is_users(frame.f_code.co_filename)

    def label(self, filename: str) -> str:
        if filename in self.labels:
            return self.labels[filename]
        home = max(filter(filename.startswith, self._libraries), key=len, default=None)
        short = filename.removeprefix(self._libraries[home]).removeprefix("src/") if home else filename
        short = short if home or self.is_users(filename) else short.removeprefix(self._site_of(filename))
        return printable(_INSTALLED.sub("", short).removeprefix(_STANDARD_LIBRARY).removeprefix(self._root))

    def frame(self, filename: str, line: int, function: str) -> Frame:
        label = self.label(filename)
        if not self.is_users(filename):
            return Frame(label, line, function)
        lines = self.texts[label].split("\n") if label in self.texts else []
        lines = lines or (linecache.getlines(filename) if self._local else [])
        code = lines[line - 1].strip() if 0 < line <= len(lines) else ""
        return Frame(label, line, function, printable(shorten(code, 200)), user=True)

    def stack(self, positions: list[Position]) -> Stack:
        """Make a stack without distdebug's own frames and the frames that started the rank."""
        self.find_torch(filename for filename, _, _ in positions)
        ours = [index for index, (filename, _, _) in enumerate(positions) if filename.startswith(OWN_CODE)]
        first_user = next((i for i, position in enumerate(positions) if self.is_users(position[0])), None)
        start = first_user if first_user is not None else ours[0] if ours else 0
        loops = [index for index, (file, _, function) in enumerate(positions) if _is_worker_loop(file, function)]
        return tuple(self.frame(*position) for position in _without_ours(positions[min([start, *loops]) :]))

    def parse_traceback(self, text: str) -> Stack:
        return self.stack(_positions(text))

    def parse_fault(self, text: str) -> Stack:
        """Return the stack of the thread that got the signal, from faulthandler's last dump."""
        threads = text.rpartition("Fatal Python error")[2].split("\n\n")
        threads.sort(key=lambda thread: "Current thread" not in thread)
        stacks = [self.stack(_positions(thread)[::-1]) for thread in threads]
        # A signal from one of torch's own threads has no Python stack, but the user's thread has.
        return next((stack for stack in stacks if any(frame.user for frame in stack)), stacks[0])


def _without_ours(positions: list[Position]) -> list[Position]:
    """Leave out distdebug's frames, the locks that they wait on, and the detour of a call through the simulator."""
    kept: list[Position] = []
    in_ours = in_detour = False
    for position in positions:
        file, _, function = position
        if file.startswith(OWN_CODE):
            in_ours = True
            if kept and kept[-1][2] == "handle_torch_function":
                in_detour = bool(kept.pop())
        elif not (in_ours and (file == threading.__file__ or function.startswith("redispatch"))):
            # The detour calls again the function that it came from.
            callers = [(each[0], each[2]) for each in kept[-2:]] if in_detour else []
            if (file, function) in callers:
                del kept[callers.index((file, function)) - len(callers) :]
            kept.append(position)
            in_ours = in_detour = False
    return kept


@lru_cache(maxsize=4096)
def _site_of(filename: str) -> str:
    path = Path(filename)
    parts = (path, *path.parents[:-1]) if path.is_absolute() else ()
    return next((_parent(str(part)) for part in parts if part.name in _installed_in(str(part.parent))), "")


@cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the files and folders that an installer has put directly in a folder, going by its records."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with suppress(OSError):
            names.update(re.findall(r"^[^/,\n]+", Path(record).read_text(errors="replace"), re.MULTILINE))
    return frozenset(names)


@cache
def _framework_folders() -> list[str]:
    folders: list[str] = []
    for name in _FRAMEWORKS:
        with suppress(ValueError):  # a module that somebody made by hand has no spec
            if (spec := find_spec(name)) and spec.origin:
                folders += (os.path.join(folder, "") for folder in spec.submodule_search_locations or ())
    return folders


@cache
def _editable_projects() -> list[str]:
    """Return the folders of the packages that were installed with `pip install -e` or `setup.py develop`."""
    return [os.path.join(project, "") for folder in dict.fromkeys(sys.path) for project in _linked_from(folder)]


def _linked_from(folder: str) -> Iterator[str]:
    for pattern in ("*.dist-info/direct_url.json", "*.egg-link"):
        for link in map(Path, glob.glob(os.path.join(glob.escape(folder), pattern))):
            with suppress(OSError, ValueError, LookupError):
                if link.suffix == ".egg-link":
                    yield link.read_text().splitlines()[0]
                elif (origin := json.loads(link.read_bytes()))["dir_info"]["editable"]:
                    yield unquote(urlparse(origin["url"]).path)


def _same_project(project: str, path: str) -> bool:
    """Whether a path is inside a project, or in the same git repository."""
    repository = next((it for it in (Path(project), *Path(project).parents) if os.path.exists(it / ".git")), project)
    return Path(path).is_relative_to(repository)


def _parent(folder: str) -> str:
    return os.path.join(Path(folder).parent, "")


def _is_worker_loop(file: str, function: str) -> bool:
    return function == "_worker_loop" and file.endswith("_utils/worker.py")


def in_worker(stack: Stack) -> Stack:
    """Return the part of a stack that is inside a DataLoader worker. A forked worker also has its parent's frames."""
    loops = [depth for depth, frame in enumerate(stack) if _is_worker_loop(frame.file, frame.function)]
    return stack[loops[-1] :] if loops else ()


def _positions(text: str) -> list[Position]:
    """Read a printed stack. It may be from a machine on which distdebug is in another folder."""
    return [
        (_OWN_ELSEWHERE.sub(lambda _: OWN_CODE, _unescape(file)), int(line), function)
        for file, line, function in _TRACEBACK_LINE.findall(text)
    ]


def _unescape(filename: str) -> str:
    """Undo faulthandler's escapes, since it writes only ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), filename)
