"""The `distdebug` command."""

from typing import Any

import click

import distdebug
from distdebug.cli.clean import clean
from distdebug.cli.doctor import doctor
from distdebug.cli.export import export
from distdebug.cli.lab import lab
from distdebug.cli.report import report
from distdebug.cli.run import run
from distdebug.errors import UsageError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from None


@click.group(cls=_Commands, commands=[run, report, export, lab, doctor, clean])
@click.version_option(distdebug.__version__, prog_name="distdebug")
def main() -> None:
    """Debug multi-rank PyTorch jobs: which rank, which line, why, and what to try."""
