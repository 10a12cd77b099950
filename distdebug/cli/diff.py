"""`distdebug diff`."""

import sys
from pathlib import Path

import click

from distdebug import api
from distdebug.cli.report import conclude, json_option, strict_option


@click.command()
@click.argument("first", type=click.Path(path_type=Path))
@click.argument("second", type=click.Path(path_type=Path))
@json_option
@strict_option
def diff(first: Path, second: Path, json_path: Path | None, strict: bool) -> None:
    """Compare two recordings, such as a run and its resumption, and explain the first step in which they part."""
    sys.exit(conclude(api.diff(first, second), json_path, strict))
