"""`distdebug run`."""

import os
import signal
import sys
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

import click

from distdebug.cli.flags import option_flags
from distdebug.cli.report import conclude, json_option, strict_option
from distdebug.job import job_of
from distdebug.launcher import nvml, targets
from distdebug.launcher.session import LiveSession
from distdebug.options import MOST_RANKS, Options
from distdebug.recording.logs import Log
from distdebug.text.words import capital

_CHUNK = 1 << 20
_REMIND_EVERY = 10.0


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
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    session, stopped = LiveSession(options, target, script), False
    with job_of(session) as job:
        stream = _Stream(session.logs())
        try:
            _follow(session, stream)
        except KeyboardInterrupt:
            stopped = True
    stream.copy(final=True)
    click.echo()
    code = conclude(job, json_path, strict)
    sys.exit(130 if stopped else code)


def _follow(session: LiveSession, stream: "_Stream") -> None:
    reminded = 0.0
    while not session.settle(0.2) or session.verdict.status == "paused":
        stream.copy()
        report = session.report(with_results=False)
        if report.status == "paused":
            click.echo("[distdebug] Going on past a breakpoint: only a notebook can stop at one.", err=True)
            job_of(session).resume(timeout=0)
        if not report.notes:
            reminded = time.monotonic() - _REMIND_EVERY + 3
        elif time.monotonic() - reminded >= _REMIND_EVERY:
            reminded = time.monotonic()
            click.echo("\n".join(f"[distdebug] {capital(note)}" for note in report.notes), err=True)


class _Stream:
    """Copies new lines of the logs to stdout, in time order, each behind its rank."""

    def __init__(self, logs: list[Log]) -> None:
        self._offsets = dict.fromkeys(logs, 0)

    def copy(self, *, final: bool = False) -> None:
        while True:
            lines = [line for log in self._offsets for line in self._new_lines(log, final)]
            lines.sort(key=lambda line: line[0])
            sys.stdout.buffer.write(b"".join(text for _, text in lines))
            sys.stdout.buffer.flush()
            if not (lines and final):
                return

    def _new_lines(self, log: Log, final: bool) -> list[tuple[float, bytes]]:
        if log.size() < self._offsets[log]:  # the rank truncated it
            self._offsets[log] = 0
        offset = self._offsets[log]
        data = log.read(offset, _CHUNK)
        *whole, rest = data.split(b"\n")
        if rest and ((len(data) == _CHUNK and not whole) or (final and len(data) < _CHUNK)):
            whole.append(rest)
            rest = b""
        self._offsets[log] += len(data) - len(rest)
        starts = list(accumulate((len(line) + 1 for line in whole), initial=offset))
        prefix = f"[{log.rank}] ".encode()
        texts = (prefix + line.rstrip(b"\r").rpartition(b"\r")[2].replace(b"\0", b"") + b"\n" for line in whole)
        return list(zip(log.times(starts[:-1]), texts, strict=True))
