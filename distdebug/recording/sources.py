"""Turns file names and printed tracebacks into frames, and tells the user's code from libraries."""

import linecache
import os
import re
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from distdebug.recording.events import Frame, Stack
from distdebug.text.words import printable, shorten

OWN_CODE = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\d+)/")
_GENERATED = re.compile(r"/torchinductor_[^/]*/")
_TRACEBACK_LINE = re.compile(r'^\s*File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)


class SourceFiles:
    """Knows what to call each source file of a job, and which are the user's."""

    def __init__(self, root: str, *, local: bool = True) -> None:
        """Unless they are `local`, the files are another machine's, and none is opened."""
        self._local = local
        self._root = os.path.join(root, "")
        self.labels: dict[str, str] = {}
        """The names of notebook cells, by the file name that they were compiled under."""
        self.texts: Mapping[str, str] = {}
        """By label: the source as the ranks read it, for a process that has not."""
        self.user_paths: tuple[str, ...] = ()
        """The user's code although installed, as the package given to `-m` may be."""

    def is_users(self, filename: str) -> bool:
        if filename in self.labels or filename.startswith(self.user_paths):
            return True
        library = filename.startswith(("<", OWN_CODE, _STANDARD_LIBRARY))
        return not (library or _INSTALLED.match(filename) or _GENERATED.search(filename))

    def label(self, filename: str) -> str:
        if filename in self.labels:
            return self.labels[filename]
        short = _INSTALLED.sub("", filename).removeprefix(_STANDARD_LIBRARY).removeprefix(self._root)
        return printable(short)

    def frame(self, filename: str, line: int, function: str) -> Frame:
        label = self.label(filename)
        if not self.is_users(filename):
            return Frame(label, line, function)
        lines = self.texts[label].split("\n") if label in self.texts else []
        lines = lines or (linecache.getlines(filename) if self._local else [])
        code = lines[line - 1].strip() if 0 < line <= len(lines) else ""
        return Frame(label, line, function, printable(shorten(code, 200)), user=True)

    def stack(self, positions: list[tuple[str, int, str]]) -> Stack:
        """Frames from (file, line, function), without distdebug's own and those that started the rank."""
        ours = [index for index, (filename, _, _) in enumerate(positions) if filename.startswith(OWN_CODE)]
        first_user = next((i for i, position in enumerate(positions) if self.is_users(position[0])), None)
        start = first_user if first_user is not None else ours[0] if ours else 0
        loops = [index for index, position in enumerate(positions) if position[2] == "_worker_loop"]
        start = min([start, *loops])
        return tuple(self.frame(*p) for p in positions[start:] if not p[0].startswith(OWN_CODE))

    def parse_traceback(self, text: str) -> Stack:
        return self.stack(_positions(text))

    def parse_fault(self, text: str) -> Stack:
        """The stack of the thread that got the signal, from faulthandler's last dump."""
        dump = text.rpartition("Fatal Python error")[2]
        threads = dump.split("\n\n")
        threads.sort(key=lambda thread: "Current thread" not in thread)
        stacks = [self.stack(_positions(thread)[::-1]) for thread in threads]
        # A signal from one of torch's own threads has no Python stack, but the user's thread has.
        return next((stack for stack in stacks if any(frame.user for frame in stack)), stacks[0])


def in_worker(stack: Stack) -> Stack:
    """The part inside a DataLoader worker, if any. A forked one's stack begins with its parent's frames."""
    loops = [depth for depth, frame in enumerate(stack) if frame.function == "_worker_loop"]
    return stack[loops[-1] :] if loops else ()


def _positions(text: str) -> list[tuple[str, int, str]]:
    return [(_unescape(file), int(line), function) for file, line, function in _TRACEBACK_LINE.findall(text)]


def _unescape(filename: str) -> str:
    """faulthandler writes only ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), filename)
