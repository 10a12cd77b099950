"""Samples the ranks' stacks for a while with py-spy."""

import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distdebug.errors import UsageError
from distdebug.launcher.stacks import SpyError, py_spy
from distdebug.recording.events import Stack
from distdebug.recording.sources import SourceFiles

_FRAME = re.compile(r"(.+?) \((.+):(\d+)\)")


def profile(pids: dict[int, int], seconds: int, files: SourceFiles) -> dict[int, Counter[Stack]]:
    """How often each rank's main thread was seen in each stack, waiting or not."""
    try:
        with ThreadPoolExecutor(len(pids) or 1) as pool:
            texts = list(pool.map(lambda pid: _record(pid, seconds), pids.values()))
    except (SpyError, OSError) as error:
        raise UsageError(f"py-spy could not profile the ranks ({error}): see `distdebug doctor`.") from None
    return {rank: _parse(text, files) for rank, text in zip(pids, texts, strict=True)}


def _record(pid: int, seconds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "stacks")
        options = ["--format=raw", "--threads", "--idle", "--nonblocking", "--full-filenames", "--rate=50"]
        py_spy(["record", *options, f"--duration={seconds}", f"--pid={pid}", f"--output={output}"], seconds + 30)
        return output.read_text(errors="replace")


def _parse(text: str, files: SourceFiles) -> Counter[Stack]:
    counts: Counter[Stack] = Counter()
    for line in text.splitlines():
        stack, _, count = line.rpartition(" ")
        thread, *frames = stack.split(";")
        matches = filter(None, map(_FRAME.fullmatch, frames))
        positions = [(match[2], int(match[3]), match[1]) for match in matches]
        # Without pausing the rank, py-spy cannot always tell a thread's name.
        if "MainThread" in thread or any(function == "serve" for _, _, function in positions):
            counts[files.stack(positions)] += int(count)
    return counts
