"""`distdebug export`."""

from pathlib import Path

import click

from distdebug.api import load


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--run", metavar="RUN", help="The run's number or cell. By default, the latest that went wrong.")
@click.option("--check", is_flag=True, help="Run the repro's code, to see whether the finding comes back.")
def export(path: Path, file: Path, run: str | None, check: bool) -> None:
    """Write the recording in PATH as one FILE: .ipynb (a repro), .html, .zip, or .json (a Perfetto trace)."""
    exported = load(path).export(
        file, run=int(run) if run and run.lstrip("-").isdecimal() else run, check=check or None
    )
    click.echo(exported)
    if check and not exported.reproduced:
        raise SystemExit(1)
