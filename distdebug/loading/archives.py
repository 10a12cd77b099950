"""A recording as a zip, by itself or inside a repro notebook."""

import base64
import copy
import io
import os
import re
import resource
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import msgspec

from distdebug.errors import UsageError
from distdebug.recording.folder import FILE_NAME
from distdebug.text.words import size

LARGEST = 4 * 2**30
"""The most bytes that a zip may unpack to."""
_MOST_EXPANSION = 50
"""How many times their packed size the events may take. Those of real jobs take about ten times."""
_ALWAYS_FITS = 2**24
_MEMORY_FOR_A_BYTE = 5
_LARGEST_NOTEBOOK = 2**29
_EMBEDDED = re.compile(r'b64decode\(\s*"([A-Za-z0-9+/=]+)"')
TAG = "distdebug-recording"


class _Metadata(msgspec.Struct):
    tags: list[str] = []


class _Cell(msgspec.Struct):
    source: str | list[str] = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def pack(folder: Path, comment: bytes = b"") -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = comment
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name)
    return data.getvalue()


def unpack(source: Path | bytes, name: str, folder: Path) -> None:
    """Extract only the files of recordings. Several recordings get a folder each, whose name is never the zip's."""
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            named = {member.filename.rpartition("/")[::2]: member for member in archive.infolist()}
            homes = sorted(home for home, bare in named if bare == "distdebug.json")
            if not homes:
                raise UsageError(f"{name} is not a recording: there is no distdebug.json in it.")
            targets = {home: folder / f"part{n}" if homes[1:] else folder for n, home in enumerate(homes, 1)}
            members = {
                targets[home] / bare: member
                for (home, bare), member in named.items()
                if home in targets and FILE_NAME.fullmatch(bare)
            }
            _check_size(members.values(), len(source) if isinstance(source, bytes) else source.stat().st_size, name)
            for path, member in members.items():
                path.parent.mkdir(exist_ok=True)
                with path.open("wb") as file:
                    _copy(archive, member, file)
    except (zipfile.BadZipFile, OSError, NotImplementedError, UnicodeDecodeError) as error:
        raise UsageError(f"{name} cannot be read as a zip: {error}.") from None


def _check_size(members: Collection[zipfile.ZipInfo], whole: int, name: str) -> None:
    """Go by the sizes that the zip declares, beyond which zipfile unpacks nothing."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise UsageError(f"{name} is packed by a method that has no limit on its memory: unzip it first.")
    if (total := sum(member.file_size for member in members)) > LARGEST:
        raise UsageError(f"{name} unpacks to {size(total)}, over the limit of {size(LARGEST)}: unzip it first.")
    events = [member for member in members if ".jsonl" in member.filename.rpartition("/")[2]]
    packed = min(sum(member.compress_size for member in events), whole)
    if (total := sum(member.file_size for member in events)) > max(_ALWAYS_FITS, _MOST_EXPANSION * packed):
        raise UsageError(
            f"{name} expands from {size(packed)} to {size(total)} of events, over the limit of {_MOST_EXPANSION} "
            "times. No real job's events do that."
        )
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if cap := next((cap for cap in caps if 0 < cap < total * _MEMORY_FOR_A_BYTE), None):
        raise UsageError(f"{name} holds {size(total)} of events, too many for this process's {size(cap)} of memory.")


def _copy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: io.BufferedWriter) -> None:
    try:
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        file.write(b"\n(the rest of this file was damaged in the zip)\n")  # which the reader reports as damage


def in_notebook(path: Path) -> bytes:
    """Return the zip in a repro notebook. The cell is found by its tag, and is read as text, never run."""
    try:
        if path.stat().st_size > _LARGEST_NOTEBOOK:
            raise UsageError(f"{path} is over the limit of {size(_LARGEST_NOTEBOOK)} for a notebook.")
        for cell in msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_Notebook).cells:
            if TAG in cell.metadata.tags and (match := _EMBEDDED.search("".join(cell.source))):
                return base64.b64decode(match[1])
    except UsageError:
        raise
    except MemoryError:
        raise UsageError(f"{path} does not fit in the memory that this process may use.") from None
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as a notebook: {error}.") from None
    raise UsageError(f"{path} is not a repro notebook: no cell holds a recording.")


def add_note(path: Path, record: bytes) -> None:
    """Add a line to the notes of the one recording in a zip or a repro notebook, and keep all else as it is."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".distdebug-") as temporary:
        draft = Path(temporary, path.name)
        if path.suffix == ".ipynb":
            old, text = in_notebook(path), path.read_bytes()
            _copy_with_note(io.BytesIO(old), draft, record)
            if (embedded := base64.b64encode(old)) not in text:
                raise OSError("its recording has been written out anew")
            draft.write_bytes(text.replace(embedded, base64.b64encode(draft.read_bytes())))
        else:
            _copy_with_note(path, draft, record)
        shutil.copymode(path, draft)
        path.open("ab").close()  # raises if the file is read-only, which replacing it would not
        os.replace(draft, path)


def _copy_with_note(source: Path | io.BytesIO, target: Path, record: bytes) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        (manifest,) = (name for name in old.namelist() if name.rpartition("/")[2] == "distdebug.json")
        notes, new.comment = manifest.removesuffix("distdebug.json") + "notes.jsonl", old.comment
        for member in old.infolist():
            if member.filename != notes:
                with old.open(member) as packed, new.open(copy.copy(member), "w") as repacked:
                    shutil.copyfileobj(packed, repacked)
        new.writestr(notes, (old.read(notes) if notes in old.namelist() else b"") + record)
