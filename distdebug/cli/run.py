"""`distdebug run`."""

from pathlib import Path
from typing import Any

import click

from distdebug.cli import torchrun
from distdebug.cli.flags import option_flags
from distdebug.cli.following import follow
from distdebug.cli.report import json_option, strict_option
from distdebug.launcher import targets
from distdebug.launcher.session import LiveSession
from distdebug.options import Options


@click.command(context_settings=torchrun.CONTEXT)
@torchrun.nproc_option
@click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@torchrun.other_flags
@option_flags()
@json_option
@strict_option
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(module: bool, json_path: Path | None, strict: bool, script: str, args: tuple[str, ...], **given: Any) -> None:
    """Run SCRIPT as torchrun would, and explain any crash or hang. It takes torchrun's flags for one node too."""
    asked = torchrun.Torchrun.take(given)
    options = Options.of(**given, env=asked.env, out=asked.out)
    target = targets.module_target(script, args) if module else targets.target_of(script, args, None)[0]
    follow(lambda: LiveSession(options, target, script), json_path, strict, quiet=asked.quiet)
