"""`distdebug run`."""

import os
from pathlib import Path
from typing import Any

import click

from distdebug.cli.flags import option_flags
from distdebug.cli.following import follow
from distdebug.cli.report import json_option, strict_option
from distdebug.launcher import targets
from distdebug.launcher.session import LiveSession
from distdebug.options import MOST_RANKS, Options
from distdebug.recording import nvml


def _nproc(_context: click.Context, _parameter: click.Parameter, value: str) -> int:
    if value in ("auto", "gpu", "cpu"):
        gpus = nvml.visible_count() if value != "cpu" else 0
        return gpus if gpus or value == "gpu" else min(os.cpu_count() or 1, MOST_RANKS)
    try:
        return int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a number of ranks.") from None


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--nproc-per-node",
    "--nproc_per_node",
    "nproc",
    default="2",
    callback=_nproc,
    metavar="N",
    help="Number of ranks, or auto, gpu or cpu as for torchrun. [default: 2]",
)
@click.option("-m", "--module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@click.option("--standalone", is_flag=True, hidden=True, expose_value=False)  # torchrun's; always so here
@option_flags()
@json_option
@strict_option
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(module: bool, json_path: Path | None, strict: bool, script: str, args: tuple[str, ...], **given: Any) -> None:
    """Run SCRIPT as torchrun would, and explain any crash or hang."""
    options = Options.of(**given)
    target = targets.module_target(script, args) if module else targets.target_of(script, args, None)[0]
    follow(lambda: LiveSession(options, target, script), json_path, strict)
