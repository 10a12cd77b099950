"""`distdebug watch`."""

from pathlib import Path
from typing import Any

import click

from distdebug.cli.flags import option_flags
from distdebug.cli.following import follow
from distdebug.cli.report import json_option, strict_option
from distdebug.launcher.watching import WatchSession
from distdebug.options import COMMAND_OPTIONS, Options


@click.command(context_settings={"allow_interspersed_args": False})
@option_flags(*(name for name, option in COMMAND_OPTIONS.items() if option.metavar and option.for_scripts))
@json_option
@strict_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def watch(json_path: Path | None, strict: bool, command: tuple[str, ...], **given: Any) -> None:
    """Run any COMMAND that starts ranks, and explain any crash or hang."""
    options = Options.of(1, **given)
    follow(lambda: WatchSession(options, command), json_path, strict)
