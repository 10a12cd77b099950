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
    draft = folder.manifest.with_suffix(".draft")  # so that a reader never sees half of it
    with suppress(OSError, UsageError):
        try:
            before = folder.manifest.stat()
            draft.write_bytes(
                msgspec.json.encode(msgspec.structs.replace(folder.read_manifest(), status=status)) + b"\n"
            )
            os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))  # recordings are sorted by this time
            draft.replace(folder.manifest)
        finally:
            draft.unlink(missing_ok=True)
