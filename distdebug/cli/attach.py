"""`distdebug attach`."""

from pathlib import Path

import click

from distdebug.cli.report import conclude, json_option, strict_option
from distdebug.launcher import attaching


@click.command()
@click.argument("pid", type=int)
@json_option
@strict_option
def attach(pid: int, json_path: Path | None, strict: bool) -> None:
    """Show where the ranks of a running job are. PID is its launcher's, or one rank's. It only reads."""
    job = attaching.attach(pid)
    click.echo(f"{job.stacks()}\n")
    conclude(job, job.report(), json_path, strict)
