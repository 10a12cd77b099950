"""`distdebug verify`."""

import signal
import sys
from pathlib import Path
from typing import Any

import click

from distdebug.cli import torchrun
from distdebug.cli.report import conclude
from distdebug.cli.scripts import Launch, script_flags
from distdebug.verification import report

_STOPS = (signal.SIGINT, signal.SIGTERM)


@click.command(context_settings=torchrun.CONTEXT)
@torchrun.nproc_option
@click.option("--steps", type=int, default=4, metavar="K", help="Optimizer steps to compare. [default: 4]")
@script_flags
def verify(steps: int, json_path: Path | None, strict: bool, script: str, **given: Any) -> None:
    """Check that SCRIPT trains on several ranks what it would in one process. It is run more than once."""
    options, target, _ = Launch.of(script, **given)
    for number in _STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt_once)
    try:
        result = report.verify(options, target, script, steps, _announce)
    except KeyboardInterrupt:
        _announce("Interrupted before the comparison was complete.")
        sys.exit(130)
    sys.exit(conclude(result, json_path, strict))


def _interrupt_once(*_: object) -> None:
    """A second KeyboardInterrupt would cut short the ending of the ranks."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _announce(text: str) -> None:
    click.echo(f"[distdebug] {text}", err=True)
