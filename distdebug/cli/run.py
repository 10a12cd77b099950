"""`distdebug run`."""

from pathlib import Path
from typing import Any

import click

from distdebug.cli import torchrun
from distdebug.cli.following import follow
from distdebug.cli.scripts import Launch, script_flags
from distdebug.launcher.session import LiveSession


@click.command(context_settings=torchrun.CONTEXT)
@torchrun.nproc_option
@script_flags
def run(json_path: Path | None, strict: bool, script: str, **given: Any) -> None:
    """Run SCRIPT as torchrun would, and explain any crash or hang. It takes torchrun's flags for one node too."""
    options, target, quiet = Launch.of(script, **given)
    follow(lambda: LiveSession(options, target, script), json_path, strict, quiet=quiet)
