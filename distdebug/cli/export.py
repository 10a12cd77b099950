"""`distdebug export`."""

from pathlib import Path

import click

from distdebug.api import load


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(path: Path, file: Path) -> None:
    """Write the recording in PATH as one FILE: .ipynb (a repro), .html, .zip, or .json (a Perfetto trace)."""
    click.echo(load(path).export(file))
