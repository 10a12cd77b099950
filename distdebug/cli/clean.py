"""`distdebug clean`: the only thing that deletes recordings."""

import shutil
from pathlib import Path

import click

from distdebug.errors import UsageError
from distdebug.recording.folder import DEFAULT_PARENT, FILE_NAME, Folder, recordings_in
from distdebug.recording.reader import Reader
from distdebug.text.words import count


@click.command()
@click.argument("parent", type=click.Path(file_okay=False, path_type=Path), default=DEFAULT_PARENT)
@click.option("--keep", type=click.IntRange(min=0), default=0, metavar="N", help="Keep the newest N.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
def clean(parent: Path, keep: int, dry_run: bool) -> None:
    """Delete the recordings in PARENT (default: distdebug-runs), except those of open jobs."""
    found = recordings_in(parent) if parent.is_dir() else []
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
        if foreign := sorted(path for path in folder.path.iterdir() if not FILE_NAME.fullmatch(path.name)):
            return f"it also holds {foreign[0].name}, which distdebug did not write."
        # A job under `record` has no launcher of ours, and only its events tell whether the ranks still run.
        if reader.recording.manifest.source != "record" and not reader.recording.manifest.launcher_is_alive():
            return ""
        reader.poll()
    except UsageError as error:
        return str(error)
    return "" if reader.recording.closed else "its job is still open."
