"""`distdebug report`, and the output and exit code that it shares with the other commands."""

import json
import os
import sys
from pathlib import Path

import click

from distdebug.api import load
from distdebug.cli.flags import option_flags
from distdebug.errors import UsageError
from distdebug.job import RecordedJob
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


def conclude(subject: RecordedJob | Report, json_path: Path | None, strict: bool) -> int:
    """Print the report, write its JSON if that was asked for, and return the exit code."""
    click.echo(repr(subject))
    result = subject if isinstance(subject, Report) else subject.report()
    if json_path:
        try:
            json_path.write_text(json.dumps(result.to_dict(), indent=2) + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write {json_path}: {error.strerror}.") from None
    failing = ("error", "warning") if strict else ("error",)
    # The status counts too, because a job has no findings if the diagnosis itself failed.
    if result.status in ("failed", "hung") or any(each.severity in failing for each in result.findings):
        return 1
    return 2 if result._is_inconclusive else 0


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@option_flags("hang_timeout")
@json_option
@strict_option
def report(paths: tuple[Path, ...], hang_timeout: float | None, json_path: Path | None, strict: bool) -> None:
    """Explain a recording: its folder or several nodes' folders, an export, or Flight Recorder dumps."""
    sys.exit(conclude(load(paths, hang_timeout=hang_timeout), json_path, strict))
