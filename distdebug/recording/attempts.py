"""The folders that `record` writes, one for each start of a job. Every node works out the same name by itself."""

import os
import socket
import tempfile
import time
from contextlib import suppress
from hashlib import blake2b
from itertools import count, islice
from pathlib import Path

import msgspec
import psutil

from distdebug._version import __version__
from distdebug.errors import UsageError
from distdebug.recording import clocks, segments
from distdebug.recording.folder import FORMAT, Folder, Manifest, is_running, node_id
from distdebug.text.words import listing

_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_PATTERNS = ("attempt-*", "*/attempt-*", "*/*/attempt-*", "*")
_SURELY_GONE = 120.0
"""Seconds of silence after which a remote rank is gone. A network disk may show a file's age a minute late."""


def claim(out: Path, rank: int, nproc: int, target: str) -> Folder:
    """Return this job's latest attempt, or a new one if this rank is already in it.

    torchrun's restart count cannot name the attempt, because it differs between nodes.
    """
    identity = repr([nproc, *map(os.environ.get, _IDENTITY)]).encode(errors="replace")
    prefix = f"attempt-{blake2b(identity, digest_size=3).hexdigest()}-"
    numbers = [int(end) for path in out.glob(prefix + "*") if (end := path.name.removeprefix(prefix)).isdecimal()]
    first = max(numbers, default=0)
    for number in count(first + bool(numbers and _is_over(out / f"{prefix}{first}"))):
        folder = Folder(out / f"{prefix}{number}")
        folder.path.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.events(rank).touch(exist_ok=False)
            break
    if not folder.manifest.exists():
        facts = (time.time(), __version__, socket.gethostname())
        manifest = Manifest(FORMAT, nproc, target, *facts, source="record", attempt=folder.path.name)
        draft = folder.path / f"rank{rank}.draft"  # so that a reader never sees half of it
        draft.write_bytes(msgspec.json.encode(manifest) + b"\n")
        draft.replace(folder.manifest)
    return folder


def _is_over(attempt: Path) -> bool:
    """Whether an attempt's ranks had all gone before this process began. Some may have died before they recorded."""
    born, files = psutil.Process().create_time(), list(islice(attempt.glob("rank*.jsonl"), 4))
    with tempfile.TemporaryFile(dir=attempt.parent) as probe:  # a shared disk has its own clock
        ahead = os.fstat(probe.fileno()).st_mtime - time.time()

    def is_gone(file: Path) -> bool:
        started = clocks.started(file)
        if started and started.node == node_id():
            return started.t < born and not is_running(started.pid, started.t)
        return segments.current(file).stat().st_mtime - ahead < born - _SURELY_GONE

    return bool(files) and all(map(is_gone, files))


def latest(paths: list[Path]) -> Folder | None:
    """The latest attempt in or below these folders, with every node's part of it."""
    below = (folder for path in paths for pattern in _PATTERNS for folder in sorted(path.glob(pattern)))
    parts, problems = [], []
    for folder in map(Folder, dict.fromkeys([*paths, *below])):
        try:
            if os.path.isfile(folder.manifest) and (manifest := folder.read_manifest()).attempt:
                # Attempts that are named one by one belong together, whatever their nodes called them.
                name = str(manifest.nproc) if folder.path in paths else manifest.attempt
                parts.append((manifest.created, folder.path, name))
        except UsageError as error:
            problems.append(str(error))
    if not parts:
        if problems:
            raise UsageError(problems[0])
        return None
    *earlier, last = attempts = _attempts(sorted(parts))
    names = listing([_name(attempt[0], paths) for attempt in reversed(earlier)], 3)
    remarks = [f"This is the last of {len(attempts)} attempts. Open an earlier one's folder to see it: {names}."]
    return Folder(last[0], others=tuple(last[1:]), remarks=(*remarks[: len(earlier)], *problems[:3]))


def _attempts(parts: list[tuple[float, Path, str]]) -> list[list[Path]]:
    """Folders of one name are parts of one attempt, unless they hold different processes as the same rank."""
    attempts: list[list[Path]] = []
    open_ones: dict[str, tuple[list[Path], dict[str, Path]]] = {}
    for _, path, name in parts:
        files = {file.name: file for file in path.glob("rank*.jsonl")}
        theirs = open_ones[name][1] if name in open_ones else {}
        shared = sorted(files.keys() & theirs.keys())[:1]
        if name not in open_ones or any(clocks.started(files[it]) != clocks.started(theirs[it]) for it in shared):
            open_ones[name] = ([], {})
            attempts.append(open_ones[name][0])
        open_ones[name][0].append(path)
        open_ones[name][1].update(files)
    return attempts


def _name(attempt: Path, paths: list[Path]) -> str:
    home = next(path for path in paths if attempt.is_relative_to(path))
    return str(attempt.relative_to(home)) if len(paths) == 1 else str(attempt.relative_to(home.parent))
