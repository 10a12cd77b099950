"""Command-line flags for the options of a job."""

from collections.abc import Callable

import click

from distdebug.options import FLAGS, OPTIONS, Function


def option_flags(*names: str) -> Callable[[Function], Function]:
    """Give a command the flags of these options, or with no names, of all that apply to a script."""

    def decorate(command: Function) -> Function:
        for name in reversed(names or [name for name in FLAGS if OPTIONS[name].for_scripts]):
            option = OPTIONS[name]
            choice = None if callable(option.check) else click.Choice(option.check)
            kind, metavar = choice or option.flag_type, None if choice else option.metavar
            command = click.option(FLAGS[name], type=kind, metavar=metavar, help=option.help)(command)
        return command

    return decorate
