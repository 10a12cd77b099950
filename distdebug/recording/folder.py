"""A recording's folder: its file names, its manifest, and making a new one."""

import os
import re
import socket
import tempfile
import time
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from distdebug._version import __version__
from distdebug.errors import UsageError
from distdebug.recording.events import Status

FORMAT = 2
DEFAULT_PARENT = Path("distdebug-runs")
MOST_RANKS = 65_536
COMMAND = -1
"""Stands in for a rank's number to name the log of a watched command, which has the output of all but its ranks."""
_LARGEST_MANIFEST = 2**20
FILE_NAME = re.compile(
    r"distdebug\.json|latest-save|notes\.jsonl|(launcher|rank\d{1,5})\.jsonl(\.(1-)?\d{1,12}|\.draft)?|"
    r"command\.(log|times)|rank\d{1,5}\.(log|times|fault|worker-fault|full)"
)
Loss = Literal["missing", "cut", "gap", "unwritten"]
"""How a stream of events is incomplete. With a gap, its end is there and an earlier part is not."""


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    nproc: int
    target: str
    created: float
    distdebug: str = ""
    host: str = ""
    pid: int = 0
    """The launcher's process id."""
    simulated_gpus: int = 0
    source: Literal["launcher", "record", "dump", "attach"] = "launcher"
    attempt: str = ""
    """Under `record`, the same in the folders that different nodes wrote for one start of the job."""
    shared_gpus: int = 0
    """The number of GPUs, if the job has more NCCL ranks than that."""
    shown_run: int = 0
    """In an export, the run to report on. 0 stands for the latest."""
    later_runs: int = 0
    """How many runs the recording holds after that one."""
    status: Status | None = None
    """That of the latest run, once the launcher has closed the job."""
    open_at_export: bool = False
    rank_losses: dict[int, Loss] = {}
    journal_loss: Literal["missing", "cut", "gap"] | None = None
    """In an export, these two say which of the original's files were incomplete."""

    @property
    def observed(self) -> bool:
        """Whether another launcher ran the job. Nobody then recorded the ranks' exits, and ranks may be missing."""
        return self.source != "launcher"

    def launcher_is_alive(self) -> bool:
        return self.host == socket.gethostname() and is_running(self.pid, self.created)


def is_running(pid: int, since: float) -> bool:
    try:
        process = psutil.Process(pid)
        # A later process may have been given the same id.
        return process.create_time() <= since + 2 and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def node_id() -> str:
    return blake2b(socket.gethostname().encode(errors="replace"), digest_size=4).hexdigest()


@dataclass
class Folder:
    path: Path
    name: str = ""
    """For a temporary folder: what the user opened."""
    others: tuple[Path, ...] = ()
    """Other nodes' folders of the same attempt."""
    remarks: tuple[str, ...] = ()
    archive: Path | None = None
    """The zip or the notebook that this folder was unpacked from, if that holds no other recording."""

    @property
    def manifest(self) -> Path:
        return self.path / "distdebug.json"

    @property
    def journal(self) -> Path:
        return self.path / "launcher.jsonl"

    @property
    def notes(self) -> Path:
        return self.path / "notes.jsonl"

    @property
    def saves(self) -> Path:
        """Where a rank that saves a checkpoint tells the others, so that all fingerprint the steps after it."""
        return self.path / "latest-save"

    def events(self, rank: int) -> Path:
        return self._of(rank, "jsonl")

    def log(self, rank: int) -> Path:
        return self._of(rank, "log")

    def log_times(self, rank: int) -> Path:
        return self._of(rank, "times")

    def fault(self, rank: int) -> Path:
        return self._of(rank, "fault")

    def worker_fault(self, rank: int) -> Path:
        return self._of(rank, "worker-fault")

    def full(self, rank: int) -> Path:
        """An empty file, which says that the rank could not write all its events."""
        return self._of(rank, "full")

    def _of(self, rank: int, suffix: str) -> Path:
        if rank == COMMAND:
            return self.path / f"command.{suffix}"
        home = next((path for path in self.others if (path / f"rank{rank}.jsonl").exists()), self.path)
        return home / f"rank{rank}.{suffix}"

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise UsageError(f"{self.path} is not a recording: {self._what_it_is()}.")
        try:
            with self.manifest.open("rb") as file:
                data = file.read(_LARGEST_MANIFEST)
            version = msgspec.json.decode(data, type=_Versioned).format
            if version > FORMAT:
                raise UsageError(
                    f"{self.name or self.path} has format {version}, and this reads up to {FORMAT}: upgrade distdebug."
                )
            manifest = msgspec.json.decode(data, type=Manifest)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise UsageError(f"{self.name or self.manifest} cannot be read: {error}.") from None
        if not 0 < manifest.nproc <= MOST_RANKS:
            raise UsageError(f"{self.name or self.manifest} is damaged: it gives {manifest.nproc} ranks.")
        return manifest

    def make_room_for(self, nproc: int) -> None:
        """Raise the manifest's number of ranks, which under `watch` is that of the largest attempt so far."""
        if (manifest := self.read_manifest()).nproc < nproc:
            manifest.nproc = nproc
            draft = self.manifest.with_suffix(".draft")  # so that a reader never sees half of it
            draft.write_bytes(msgspec.json.encode(manifest) + b"\n")
            draft.replace(self.manifest)

    def _what_it_is(self) -> str:
        if not self.path.is_dir():
            return "it is not a folder" if self.path.exists() else "there is no such folder"
        if inside := recordings_in(self.path):
            return f"it holds recordings, of which the newest is {inside[-1].path}"
        return f"it has no {self.manifest.name}"


def recordings_in(parent: Path) -> list[Folder]:
    """Return the recordings in a folder, oldest first."""
    folders = (Folder(path) for path in parent.iterdir() if not path.is_symlink())
    found = (folder for folder in folders if folder.manifest.is_file())
    return sorted(found, key=lambda folder: folder.manifest.stat().st_mtime)


def create(out: str | os.PathLike[str] | None, nproc: int, target: str, **gpus: Any) -> Folder:
    path = DEFAULT_PARENT if out is None else Path(out).expanduser()
    manifest = Manifest(FORMAT, nproc, target, time.time(), __version__, socket.gethostname(), os.getpid(), **gpus)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if out is None:
            path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=path))
        elif any(path.iterdir()):
            raise UsageError(f"The folder {path} is not empty, and a recording needs one of its own.")
        folder = Folder(path.absolute())
        with folder.manifest.open("xb") as file:
            file.write(msgspec.json.encode(manifest) + b"\n")
    except OSError as error:
        raise UsageError(f"Cannot write a recording to {path}: {error.strerror or error}.") from None
    return folder
