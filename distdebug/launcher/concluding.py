"""Records the launcher's verdict, so that losing one file of a recording does not lose how its run ended."""

import os
from contextlib import suppress

import msgspec

from distdebug.diagnose.damage import conclusion
from distdebug.errors import UsageError
from distdebug.recording.events import Status
from distdebug.recording.folder import Folder
from distdebug.views.session import Session


def record(session: Session) -> None:
    """Add the verdict to the launcher's file, for when a rank's is lost."""
    with session.changed:
        session.reader.append(conclusion(session.recording, session.verdict.status, session.verdict.findings))


def set_status(folder: Folder, status: Status | None) -> None:
    """Put the status in the manifest, for when the launcher's file is lost."""
    # In place and with one write, because a full disk has no room for a new file.
    with suppress(OSError, UsageError), folder.manifest.open("r+b", buffering=0) as file:
        before, manifest = os.fstat(file.fileno()), msgspec.structs.replace(folder.read_manifest(), status=status)
        file.write(msgspec.json.encode(manifest).ljust(before.st_size - 1) + b"\n")
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))  # recordings are sorted by this time
