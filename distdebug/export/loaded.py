"""What is different about a recording that was loaded: it has no ranks, and its folder may be a temporary copy."""

import warnings
import zipfile
import zlib

import msgspec

from distdebug.errors import UsageError
from distdebug.loading import archives
from distdebug.recording.events import Noted
from distdebug.views.scrubbing import Scrubber
from distdebug.views.session import Session


class NoRanksError(UsageError, AttributeError):
    def __init__(self, method: str) -> None:
        super().__init__(
            f"`{method}` needs live ranks, and this is only a recording of them, which holds no variables. "
            "It has report(), stacks(), logs() and collectives(). For live ranks, run the job again: "
            'export("repro.ipynb") writes a notebook that does.'
        )


def save_note(session: Session, note: Noted) -> None:
    """Write a note to the file that a temporary folder was unpacked from, or else warn that it is not saved."""
    folder = session.folder
    if not folder.name:
        return
    why = f"{folder.name} cannot hold it"
    if folder.archive:
        clean = msgspec.structs.replace(note, text=Scrubber(None).whole(note.text))  # the file is one to pass on
        try:
            archives.add_note(folder.archive, msgspec.json.encode(clean) + b"\n")
            return
        except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            why = f"{folder.name} cannot be written ({getattr(error, 'strerror', None) or error})"
    warnings.warn(f"The note is not saved, because {why}: export the recording to keep it.", stacklevel=3)
