"""`distdebug attach`."""

import sys
from pathlib import Path

import click

from distdebug import api
from distdebug.cli.report import conclude, json_option, strict_option


@click.command()
@click.argument("pid", type=int)
@json_option
@strict_option
def attach(pid: int, json_path: Path | None, strict: bool) -> None:
    """Show where the ranks of a running job are. PID is its launcher's, or one rank's. Nothing is changed."""
    job = api.attach(pid)
    click.echo(f"{job.stacks()}\n")
    sys.exit(conclude(job, json_path, strict))
