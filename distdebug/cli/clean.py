"""`distdebug clean`: the only thing that deletes recordings."""

import shutil
import socket
import time
from pathlib import Path

import click

from distdebug.errors import UsageError
from distdebug.recording import exit_status
from distdebug.recording.folder import DEFAULT_PARENT, FILE_NAME, Folder, recordings_in
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader
from distdebug.text.words import count

_OPEN = "its job is still open."
_AFTER_SIGNAL = 600.0
_AFTER_SILENCE = 24 * 3600.0


@click.command()
@click.argument("parent", type=click.Path(file_okay=False, path_type=Path), default=DEFAULT_PARENT)
@click.option("--keep", type=click.IntRange(min=0), default=0, metavar="N", help="Keep the newest N.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
def clean(parent: Path, keep: int, dry_run: bool) -> None:
    """Delete the recordings in PARENT (default: distdebug-runs), except those of open jobs."""
    found = recordings_in(parent) if parent.is_dir() else []
    if not found and Folder(parent).manifest.is_file():
        click.echo(f"{parent} is itself a recording. `clean` takes the folder that holds recordings.")
    elif not found:
        click.echo(f"There is no recording directly inside {parent}.")
    deleted = 0
    for folder in found[: max(len(found) - keep, 0)]:
        if reason := _reason_to_keep(folder):
            click.echo(f"Kept {folder.path}: {reason}")
            continue
        deleted += 1
        if dry_run:
            click.echo(folder.path)
        else:
            shutil.rmtree(folder.path)
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {count(deleted, 'recording')}.")


def _reason_to_keep(folder: Folder) -> str:
    try:
        reader = Reader(folder)
        manifest = reader.recording.manifest
        if foreign := sorted(path for path in folder.path.iterdir() if not FILE_NAME.fullmatch(path.name)):
            return f"it also holds {foreign[0].name}, which distdebug did not write."
        is_remote = manifest.host not in ("", socket.gethostname())
        if manifest.source != "record" and not (is_remote or manifest.launcher_is_alive()):
            return ""
        reader.poll()
    except UsageError as error:
        return str(error)
    if manifest.source == "record":
        return _reason_to_keep_ranks(reader.recording, folder) if manifest.host else ""
    if reader.recording.closed and not reader.recording.abandoned:
        return ""
    return f"its job may still be open on {manifest.host}: clean it there." if is_remote else _OPEN


def _reason_to_keep_ranks(recording: Recording, folder: Folder) -> str:
    """A rank on another node also falls silent if it holds the GIL, is stopped, or has no room to write."""
    running = exit_status.running_ranks(recording)
    if any(running.values()):
        return _OPEN
    quiet = time.time() - max(path.stat().st_mtime for path in folder.path.iterdir())
    for rank in recording.ranks:
        is_out_of_sight = running.get(rank.number) is None and folder.events(rank.number).exists()
        # A rank may go on for a while after a signal, to save a checkpoint.
        patience = _AFTER_SIGNAL if rank.exited or rank.stopped else _AFTER_SILENCE
        if is_out_of_sight and not rank.run.outcome and quiet < patience:
            return f"rank {rank.number} has recorded no end, so its job may still be running on another node."
    return ""
