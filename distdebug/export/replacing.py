"""Marks each export with a digest, so that a later one replaces it only if nobody has changed it."""

import json
import re
import zipfile
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any

from distdebug.errors import UsageError
from distdebug.recording.folder import FILE_NAME, Folder

MARK = "distdebug_repro"
"""The key of an export's own entry in a notebook's metadata."""
UNSEALED = "distdebug export " + "0" * 16
"""What a page or a trace holds in place of its digest, until `seal` fills that in."""
_SEAL = re.compile(rb"distdebug export [0-9a-f]{16}")


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def seal(data: bytes) -> bytes:
    blank = _SEAL.sub(UNSEALED.encode(), data, count=1)
    return _SEAL.sub(f"distdebug export {_digest(blank)}".encode(), blank, count=1)


def of_cells(cells: Iterable[dict[str, Any]]) -> str:
    """Return the digest of a notebook's sources. Running it changes none, but may add an empty cell."""
    sources = ("".join(cell["source"]).strip() for cell in cells)
    return _digest(json.dumps(list(filter(None, sources))).encode())


def of_notes(folder: Folder) -> bytes:
    """Return the comment for a recording's zip. Notes are all that distdebug adds to one later."""
    return _digest(_notes_in(folder)).encode()


def _notes_in(folder: Folder) -> bytes:
    return folder.notes.read_bytes() if folder.notes.exists() else b""


def check(path: Path, source: Folder) -> None:
    """Refuse to write over anything but an export that is as distdebug left it."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        is_ours, is_unchanged = _examine(path, source)
    except (ValueError, LookupError, TypeError, RecursionError, zipfile.BadZipFile):
        is_ours = is_unchanged = False
    if not is_unchanged:
        what = "is an export that may have been changed since" if is_ours else "is a file of your own"
        raise UsageError(f"{path} {what}, and would be lost: choose another name, or delete it.")


def _examine(path: Path, source: Folder) -> tuple[bool, bool]:
    """Tell whether a file is an export, and whether all that it holds can be made again."""
    match path.suffix.lower():
        case ".ipynb":
            notebook = json.loads(path.read_bytes())
            mark = notebook["metadata"][MARK]
            return True, isinstance(mark, dict) and mark["cells"] == of_cells(notebook["cells"])
        case ".zip":
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
                notes = archive.read("notes.jsonl") if "notes.jsonl" in names else b""
                is_ours = not json.loads(archive.read("distdebug.json")).get("pid")
                is_known = archive.comment == _digest(notes).encode() or _times(notes) <= _times(_notes_in(source))
            return is_ours, is_ours and is_known and all(map(FILE_NAME.fullmatch, names))
    data = path.read_bytes()
    is_ours = bool(_SEAL.search(data))
    return is_ours, is_ours and seal(data) == data


def _times(notes: bytes) -> set[float]:
    return {json.loads(line)["t"] for line in notes.splitlines()}
