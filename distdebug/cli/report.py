"""`distdebug report`, and the ending that it shares with `run`."""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

import click

from distdebug.errors import UsageError
from distdebug.recorded import RecordedJob, load
from distdebug.views.report import Report


def _writable(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"Cannot write {path}: its folder does not exist or is not writable.")
    return path


json_option = click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_writable,
    help="Also write the report to this file.",
)
strict_option = click.option("--strict", is_flag=True, help="Exit with 1 for warnings too.")


def conclude(job: RecordedJob, result: Report, json_path: Path | None, strict: bool) -> NoReturn:
    click.echo(repr(job))
    if json_path:
        try:
            json_path.write_text(json.dumps(result.to_dict(), indent=2) + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write {json_path}: {error.strerror}.") from None
    failing = ("error", "warning") if strict else ("error",)
    sys.exit(int(any(finding.severity in failing for finding in result.findings)))


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--hang-timeout", type=float, metavar="SECONDS", help="In a recorded job, count so long a wait as a hang."
)
@json_option
@strict_option
def report(paths: tuple[Path, ...], hang_timeout: float | None, json_path: Path | None, strict: bool) -> None:
    """Explain a recording: its folder or several nodes' folders, an export, or Flight Recorder dumps."""
    job = load(paths, hang_timeout=hang_timeout)
    conclude(job, job.report(), json_path, strict)
