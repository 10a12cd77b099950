"""The command line of a command that launches a script, as `run` and `verify` do."""

from typing import Any, NamedTuple

import click

from distdebug.cli import torchrun
from distdebug.cli.flags import option_flags
from distdebug.cli.report import json_option, strict_option
from distdebug.launcher import targets
from distdebug.options import Function, Options
from distdebug.rank.protocol import Target


def script_flags(command: Function) -> Function:
    """Give a command what follows its own flags. `Launch.of` reads all but `script`, `json_path` and `strict`."""
    decorators = (
        click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, like python -m."),
        torchrun.other_flags,
        option_flags(),
        json_option,
        strict_option,
        click.argument("script"),
        click.argument("args", nargs=-1, type=click.UNPROCESSED),
    )
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


class Launch(NamedTuple):
    options: Options
    target: Target
    quiet: set[int]

    @classmethod
    def of(cls, script: str, module: bool, args: tuple[str, ...], **given: Any) -> "Launch":
        args = args[1:] if args[:1] == ("--",) else args  # as torchrun's parser drops it
        asked = torchrun.Torchrun.take(given)
        options = Options.of(**given, env=asked.env, out=asked.out)
        target = targets.module_target(script, args) if module else targets.target_of(script, args, None)[0]
        return cls(options, target, asked.quiet)
