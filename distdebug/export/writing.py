"""Writes an export, in the format that its suffix names."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from distdebug.errors import UsageError
from distdebug.export import copying, notebook, page, trace
from distdebug.export.contents import Contents
from distdebug.loading import archives
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.text.words import count, paragraphs, size
from distdebug.views.display import View
from distdebug.views.scrubbing import Scrubber

_SUFFIXES = (".ipynb", ".html", ".zip", ".json")
_LOG_BYTES = 4 * 2**20
"""How much of the logs of all ranks together is kept, in anything but a zip."""


@dataclass(frozen=True, repr=False)
class Exported(View):
    path: Path
    removed: list[str]
    missing: list[str]
    _bytes: int

    def __fspath__(self) -> str:
        return str(self.path)

    def _text(self) -> str:
        lists = {"Removed": self.removed, "Not included": self.missing}
        told = ("\n  ".join([f"{heading}:", *lines]) for heading, lines in lists.items() if lines)
        return paragraphs(f"Wrote {self.path} ({size(self._bytes)}). Read it before you share it.", *told)


def write(path: Path, folder: Folder, recording: Recording) -> Exported:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UsageError(f"An export's name ends in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}, unlike {path}.")
    scrubber = Scrubber(recording.provenance.configured)
    log_bytes = None if suffix == ".zip" else max(_LOG_BYTES // len(recording.ranks), 2**14)
    try:
        if suffix == ".ipynb" and path.is_file() and (text := path.read_bytes()) and notebook.MARK.encode() not in text:
            raise UsageError(f"{path} is a notebook of your own, and would be lost: choose another name.")
        # Beside the target, so that the finished file can take its place in one step.
        with tempfile.TemporaryDirectory(dir=path.absolute().parent, prefix=".distdebug-") as temporary:
            copy, finished = Path(temporary, "recording"), Path(temporary, "export")
            copy.mkdir()
            cut = copying.copy(folder, recording.manifest, Folder(copy), scrubber, log_bytes)
            removed = [f"{kind}, in {count(n, 'place')}" for kind, n in sorted(scrubber.removed.items())]
            contents = Contents(Folder(copy), removed, cut)
            written = finished.write_bytes(_render(suffix, contents, copy))
            os.replace(finished, path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None
    return Exported(path, removed, contents.missing() if suffix == ".ipynb" else [], written)


def _render(suffix: str, contents: Contents, copy: Path) -> bytes:
    match suffix:
        case ".ipynb":
            return notebook.render(contents, archives.pack(copy))
        case ".html":
            return page.render(contents)
        case ".json":
            return trace.render(contents)
    return archives.pack(copy)
