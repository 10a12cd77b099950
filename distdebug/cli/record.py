"""`distdebug record`."""

import os
from pathlib import Path

import click

from distdebug.cli.flags import option_flags
from distdebug.errors import UsageError


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The same on every rank.")
@click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@option_flags("silent_checks", "recording_limit")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def record(out: Path, module: bool, script: str, args: tuple[str, ...], **options: str | None) -> None:
    """Run one rank of SCRIPT and record it: torchrun ... -m distdebug record --out DIR SCRIPT ARGS"""
    if not module and not os.path.isfile(script):
        raise UsageError(f"There is no script to read at {os.path.abspath(script)}.")
    from distdebug.rank.protocol import Script
    from distdebug.rank.record import run  # which --help should not wait for

    run(out, Script(script, args, module), **options)
