"""The `distdebug` command."""

from importlib import import_module
from typing import Any

import click

from distdebug._version import __version__
from distdebug.errors import UsageError

_NAMES = ("watch", "run", "verify", "record", "attach", "report", "diff", "export", "lab", "doctor", "clean")


class _Commands(click.Group):
    """Imports a command only when it is asked for, so that `record` brings no more into a rank than it needs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(import_module(f"distdebug.cli.{name}"), name) if name in _NAMES else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="distdebug")
def main() -> None:
    """Debug multi-rank PyTorch jobs: which rank, which line, why, and what to try."""
