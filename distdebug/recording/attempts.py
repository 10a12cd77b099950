"""The folders that `record` writes: one for each start of a job, which every node names alike without a word."""

import os
import socket
import time
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path

import msgspec

from distdebug.errors import UsageError
from distdebug.recording.folder import FORMAT, Folder, Manifest
from distdebug.words import listing

_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_PATTERNS = ("attempt-*", "*/attempt-*", "*/*/attempt-*", "*")


def claim(out: Path, rank: int, nproc: int, target: str, version: str) -> Folder:
    """The first attempt of this job that has no file of this rank. The agents' restart counts differ between nodes."""
    identity = repr([nproc, *map(os.environ.get, _IDENTITY)]).encode(errors="replace")
    for number in count():
        folder = Folder(out / f"attempt-{blake2b(identity, digest_size=3).hexdigest()}-{number}")
        folder.path.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.events(rank).touch(exist_ok=False)
            break
    if not folder.manifest.exists():
        facts = (time.time(), version, socket.gethostname())
        manifest = Manifest(FORMAT, nproc, target, *facts, source="record", attempt=folder.path.name)
        draft = folder.path / f"rank{rank}.draft"  # so that a reader never sees half of it
        draft.write_bytes(msgspec.json.encode(manifest) + b"\n")
        draft.replace(folder.manifest)
    return folder


def latest(paths: list[Path]) -> Folder | None:
    """The latest attempt in or below these folders, with every node's part of it."""
    below = (folder for path in paths for pattern in _PATTERNS for folder in sorted(path.glob(pattern)))
    attempts: dict[str, list[tuple[float, Path]]] = {}
    problems = []
    for folder in map(Folder, dict.fromkeys([*paths, *below])):
        try:
            if os.path.isfile(folder.manifest) and (manifest := folder.read_manifest()).attempt:
                attempts.setdefault(manifest.attempt, []).append((manifest.created, folder.path))
        except UsageError as error:
            problems.append(str(error))
    if not attempts:
        if problems:
            raise UsageError(problems[0])
        return None
    *earlier, last = sorted(sorted(parts) for parts in attempts.values())
    names = listing([parts[0][1].name for parts in reversed(earlier)], 3)
    remarks = [f"This is the last of {len(attempts)} attempts. Open an earlier one's folder to see it: {names}."]
    first, *others = (path for _, path in last)
    return Folder(first, others=tuple(others), remarks=(*remarks[: len(earlier)], *problems[:3]))
