"""Finds the folder to read, whatever form a recording comes in."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
import zipfile
from pathlib import Path

from distdebug.errors import UsageError
from distdebug.loading import archives
from distdebug.recording import attempts
from distdebug.recording.folder import FILE_NAME, Folder
from distdebug.text.words import count, size

DUMP_NAME = re.compile(r"(.*?)(\d{1,5})(\.json|\.pkl|\.pickle)?")
"""The name of a Flight Recorder dump: a prefix, the rank, and perhaps a suffix."""
_LARGEST_DUMP = 2**28
_DUMP_BYTES_A_SECOND = 2**21


def open_any(sources: list[Path] | bytes) -> Folder:
    if isinstance(sources, bytes):
        return _unpacked(sources, "the embedded recording")
    paths = [source.absolute() for source in sources]
    path = paths[0]
    if absent := next((each for each in paths if not os.path.exists(each)), None):
        raise UsageError(f"{absent} is not a recording: there is no such folder or file.")
    if len(paths) == 1 and FILE_NAME.fullmatch(path.name) and path.is_file():
        return Folder(path.parent)
    if len(paths) == 1 and path.is_file():
        if path.suffix == ".ipynb":
            return _unpacked(archives.in_notebook(path), str(sources[0]), path)
        if path.suffix == ".zip" or zipfile.is_zipfile(path):
            return _unpacked(path, str(sources[0]), path)
    if len(paths) == 1 and os.path.isfile(Folder(path).manifest):
        return Folder(path)
    found = attempts.latest(paths) or _imported(paths, str(sources[0]))
    if found is None and len(paths) > 1:
        raise UsageError("Several paths must be the nodes' folders of one recorded job, or Flight Recorder dumps.")
    return found or Folder(path)  # reading that folder fails, and says what it is instead


def temporary(name: str) -> Folder:
    """Make a folder that is deleted with the last reference to it. `name` is what messages call it."""
    path = Path(tempfile.mkdtemp(prefix="distdebug-"))
    folder = Folder(path, name)
    weakref.finalize(folder, _remove, path, os.getpid())
    return folder


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)


def _unpacked(source: Path | bytes, name: str, archive: Path | None = None) -> Folder:
    folder = temporary(name)
    archives.unpack(source, name, folder.path)
    if folder.manifest.exists():
        folder.archive, manifest = archive, folder.read_manifest()
        if manifest.later_runs:
            later = count(manifest.later_runs, "later run")
            folder.remarks = (f"This is run {manifest.shown_run} of the job. The logs also cover {later}.",)
    else:
        found = attempts.latest([folder.path])
        if found is None:
            raise UsageError(f"{name} holds several recordings: unzip it, and open one.")
        if found.remarks:
            folder.remarks = ("It holds more than this attempt, the latest: unzip it to see the rest.",)
        folder.path, folder.others = found.path, found.others
    return folder


def _dumps(paths: list[Path]) -> list[Path]:
    """Find the Flight Recorder dumps. A single file stands for all the ranks' files that are named like it."""
    alike = DUMP_NAME.fullmatch(paths[0].name) if len(paths) == 1 and paths[0].is_file() else None
    folders = [paths[0].parent] if alike else paths
    files = [file for path in folders for file in (sorted(path.glob("*")) if path.is_dir() else [path])]
    sets: dict[tuple[str, str], list[Path]] = {}
    for file in files:
        if (match := DUMP_NAME.fullmatch(file.name)) and not FILE_NAME.fullmatch(file.name) and file.is_file():
            sets.setdefault((match[1], match[3]), []).append(file)
    # Pickles have stacks, which JSON lacks.
    best = max(sets, key=lambda key: (len(sets[key]), key[1] != ".json"), default=("", ""))
    return sets.get((alike[1], alike[3]) if alike else best, [])


def _imported(paths: list[Path], name: str) -> Folder | None:
    dumps = _dumps(paths)
    if not dumps:
        return None
    sizes = {dump: dump.stat().st_size for dump in dumps}
    if sizes[largest := max(sizes, key=sizes.__getitem__)] > _LARGEST_DUMP:
        raise UsageError(f"{largest} is over the limit of {size(_LARGEST_DUMP)} for a Flight Recorder dump.")
    folder, seconds = temporary(name), 20 + sum(sizes.values()) / _DUMP_BYTES_A_SECOND
    # In a process of its own, because a pickle that can run no code can still exhaust the stack or the memory.
    # The child imports from where this process does, but nothing from the current folder, which may hold the dumps.
    places = [*(place for place in sys.path if place not in ("", os.getcwd())), str(Path(__file__).parents[2])]
    program = f"import sys; sys.path[:] = {places!r}; from distdebug.loading.flight_recorder import main; main()"
    request = b"\0".join(map(os.fsencode, [folder.path, *dumps]))
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-c", program], input=request, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"{name} cannot be read as Flight Recorder dumps within {seconds:.0f} s.") from None
    problems = done.stdout.decode(errors="replace").splitlines()
    if done.returncode or not folder.manifest.exists():
        cause = problems[0] if problems and not done.returncode else "They are too large or too deeply nested."
        raise UsageError(f"{name} is not a recording, and cannot be read as Flight Recorder dumps. {cause}")
    folder.remarks += tuple(problems[:5])
    return folder
