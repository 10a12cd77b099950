"""Follows a live job in a terminal, for `run` and `watch`."""

import math
import signal
import sys
import time
from collections.abc import Callable, Container
from itertools import accumulate
from pathlib import Path

import click

from distdebug.cli.report import conclude
from distdebug.job import job_of
from distdebug.launcher.session import LiveSession
from distdebug.recording.logs import Log, label
from distdebug.text.controls import for_terminal, visible
from distdebug.text.words import capital

_CHUNK = 1 << 20
_BURST = 1.0
_REMIND_EVERY = 10.0


def follow(start: Callable[[], LiveSession], json_path: Path | None, strict: bool, quiet: Container[int] = ()) -> None:
    """Start a job, stream the logs of all but the `quiet` ranks until it settles, end it, print the report and exit."""
    _interrupt_once()
    session, stopped = start(), False
    with job_of(session) as job:
        stream = _Stream(lambda: [log for log in session.logs() if log.rank not in quiet])
        try:
            _follow(session, stream)
        except KeyboardInterrupt:
            stopped = True
            session.note_interrupt()
    stream.copy(final=True)
    click.echo()
    code = conclude(job, json_path, strict)
    sys.exit(130 if stopped else code)


def _interrupt_once() -> None:
    """Take a burst of signals for one. `timeout` signals a command and then its group, which would lose the report."""
    first = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal first
        if time.monotonic() - first >= _BURST:
            first = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a shell's background job
        signal.signal(signal.SIGINT, interrupt)


def _follow(session: LiveSession, stream: "_Stream") -> None:
    reminded = 0.0
    announced = set()
    while not session.settle(0.2) or session.verdict.status == "paused":
        stream.copy()
        report = session.report(with_results=False)
        if report.status == "paused":
            click.echo("[distdebug] Going on past a breakpoint: only a notebook can stop at one.", err=True)
            job_of(session).resume(timeout=0)
        for finding in report.findings:
            if finding.family == "slow" and (key := (finding.rule, *finding.ranks)) not in announced:
                announced.add(key)
                click.echo(f"[distdebug] So far, {visible(finding.summary)}", err=True)
        if not report.notes:
            reminded = time.monotonic() - _REMIND_EVERY + 3
        elif time.monotonic() - reminded >= _REMIND_EVERY:
            reminded = time.monotonic()
            click.echo("\n".join(f"[distdebug] {capital(visible(note))}" for note in report.notes), err=True)


class _Stream:
    """Copies new lines of the logs to stdout, in time order, each behind its rank."""

    def __init__(self, logs: Callable[[], list[Log]]) -> None:
        self._current_logs = logs
        self._offsets: dict[Log, int] = {}

    def copy(self, *, final: bool = False) -> None:
        known = {log.rank for log in self._offsets}  # a watched command's ranks come later
        self._offsets |= {log: 0 for log in self._current_logs() if log.rank not in known}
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
        prefix = f"[{label([log.rank])}] ".encode()
        texts = (prefix + for_terminal(line) + b"\n" for line in whole)
        return list(zip(log.times(starts[:-1]), texts, strict=True))
