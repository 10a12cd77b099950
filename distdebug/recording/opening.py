"""Finds the folder to read, whatever form a recording comes in."""

import os
import shutil
import tempfile
import weakref
import zipfile
from pathlib import Path

from distdebug.recording import archives
from distdebug.recording.folder import Folder


def open_any(source: Path | bytes) -> Folder:
    if isinstance(source, bytes):
        return _unpacked(source, "the embedded recording")
    if source.is_file() and source.suffix == ".ipynb":
        return _unpacked(archives.in_notebook(source), str(source))
    if source.is_file() and (source.suffix == ".zip" or zipfile.is_zipfile(source)):
        return _unpacked(source, str(source))
    return Folder(source.absolute())


def temporary(name: str) -> Folder:
    """It is deleted with the last reference to it."""
    folder = Folder(Path(tempfile.mkdtemp(prefix="distdebug-")), name)
    weakref.finalize(folder, _remove, folder.path, os.getpid())
    return folder


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)


def _unpacked(source: Path | bytes, name: str) -> Folder:
    folder = temporary(name)
    archives.unpack(source, name, folder.path)
    return folder
