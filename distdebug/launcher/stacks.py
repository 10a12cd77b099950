"""Takes the stacks of live ranks: with py-spy, which needs no GIL, or else by asking them."""

import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from distdebug.launcher.workers import WorkerGroup
from distdebug.rank import protocol as p
from distdebug.recording.events import Frame, Stack
from distdebug.recording.sources import SourceFiles, in_worker
from distdebug.views.stacks import Stacks, Thread

_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".S")


class SpyError(Exception):
    pass


def py_spy(arguments: list[str], timeout: float = 30) -> str:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    program = shutil.which("py-spy", path=search)
    if program is None:
        raise SpyError("py-spy is not installed")
    try:
        done = subprocess.run([program, *arguments], capture_output=True, errors="replace", timeout=timeout, check=True)
    except subprocess.CalledProcessError as error:
        raise SpyError(error.stderr.strip().partition("\n")[0].rstrip(".")) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SpyError(str(error)) from None
    return done.stdout


def dump(pid: int, *, native: bool = False, pausing: bool = True) -> list[dict[str, Any]]:
    """Return what `py-spy dump` says of each thread of a process."""
    return json.loads(
        py_spy(["dump", "--json", f"--pid={pid}", *["--native"] * native, *["--nonblocking"] * (not pausing)])
    )


class StackTaker:
    def __init__(
        self, workers: WorkerGroup, cells: Mapping[str, tuple[str, str]], sources: Mapping[str, str], libraries: str
    ) -> None:
        self._workers = workers
        self.files = SourceFiles(workers.root, libraries=libraries)
        self.files.claim(*{path for worker in workers.ranks for path in worker.claimed})
        self.files.labels = {filename: label for filename, (label, _) in cells.items()}
        self.files.texts = {**sources, **dict(cells.values())}

    def take(self, ranks: Iterable[int], *, native: bool = False) -> Stacks:
        with ThreadPoolExecutor(4) as pool:
            taken = list(pool.map(lambda rank: self._take(rank, native), ranks))
        notes = dict.fromkeys(note for _, note in taken if note)
        return Stacks([thread for threads, _ in taken for thread in threads], list(notes))

    def main_stack(self, rank: int) -> Stack:
        """Return the main thread's stack. The rank is asked first, which is cheaper than py-spy and pauses nothing."""
        threads = self._ask(rank, timeout=0.2)
        if threads is None:
            threads = self._take(rank, native=False)[0]
        return threads[0].stack if threads else ()

    def quick_stacks(self, ranks: Iterable[int]) -> dict[int, Stack]:
        """Return the main thread's stack of each rank that answers at once."""
        replies = self._workers.ask(p.Look(), ranks, timeout=0.5)
        return {rank: reply[0].stack for rank, reply in replies.items() if isinstance(reply, list) and reply}

    def loader_stacks(self, rank: int) -> list[Thread]:
        """Return the stacks of the rank's DataLoader workers."""
        threads = []
        for child in self._workers.ranks[rank].descendants():
            with suppress(SpyError, psutil.Error):
                if stack := in_worker(self._spy(rank, child.pid, native=False)[0].stack):
                    threads.append(Thread(rank, "DataLoader worker", stack))
        return threads

    def _take(self, rank: int, native: bool) -> tuple[list[Thread], str]:
        process = self._workers.ranks[rank]
        if process.ps is None or process.poll() is not None:
            return [], ""
        try:
            return self._spy(rank, process.ps.pid, native) + self.loader_stacks(rank), ""
        except SpyError as error:
            threads = self._ask(rank, timeout=1)
            if threads is None:
                return [], f"Rank {rank} has no stack: py-spy failed ({error}) and the rank does not answer."
            return threads, (
                f"py-spy could not read the ranks ({error}), so they gave their own stacks, without native "
                "frames or DataLoader workers. `distdebug doctor` says how to allow it."
            )

    def _ask(self, rank: int, timeout: float) -> list[Thread] | None:
        reply = self._workers.ask(p.Look(), [rank], timeout).get(rank)
        return [Thread(rank, t.name, t.stack) for t in reply] if isinstance(reply, list) else None

    def _spy(self, rank: int, pid: int, native: bool) -> list[Thread]:
        threads, pausing = [], not self._workers.ranks[rank].is_suspended  # py-spy cannot pause what is stopped already
        for thread in dump(pid, native=native and pausing, pausing=pausing):
            name = thread.get("thread_name") or "thread"
            if not name.startswith(p.THREAD_PREFIX):
                positions = [(f["filename"], f["line"], f["name"]) for f in reversed(thread["frames"])]
                threads.append(Thread(rank, name, self._stack(positions)))
        if not threads:
            raise SpyError("it found no Python thread")
        return sorted(threads, key=lambda thread: thread.name != "MainThread")

    def _stack(self, positions: list[tuple[str, int, str]]) -> Stack:
        def is_native(filename: str) -> bool:
            return filename.endswith(_NATIVE_SUFFIXES) or ".so" in filename or filename == "?"

        # Only the native frames below the last Python frame say anything about the wait.
        last = max((i for i, position in enumerate(positions) if not is_native(position[0])), default=-1)
        python = self.files.stack([position for position in positions if not is_native(position[0])])
        return (
            *python,
            *(Frame(os.path.basename(file), line, name) for file, line, name in positions[last + 1 :]),
        )
