"""Temporary folders that are removed even if this process is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from distdebug.launcher.lifelines import new_lifeline

# The second try is for processes that were still writing there.
_SCRIPT = 'read line; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


class Janitor:
    """A shell that removes a folder once its pipe from this process closes."""

    def __init__(self, path: str) -> None:
        theirs, self._lifeline = new_lifeline()
        with theirs:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, os.path.abspath(path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])},
                start_new_session=True,  # out of reach of a signal to the launcher's group
            )

    def remove(self) -> None:
        self._lifeline.close()
        self._shell.wait()


@contextmanager
def temporary_folder() -> Iterator[str]:
    path = tempfile.mkdtemp(prefix="distdebug-")
    janitor = Janitor(path)
    try:
        yield path
    finally:
        janitor.remove()
