"""Follows a live job in a terminal, for `run` and `watch`."""

import math
import os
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
_INTERRUPTED = 130
_PATIENCE = 30.0
"""Seconds after the first Ctrl-C from which on another one ends the command at once."""
_COPY_EVERY, _REPORT_EVERY, _REMIND_EVERY = 0.2, 1.0, 10.0


def follow(start: Callable[[], LiveSession], json_path: Path | None, strict: bool, quiet: Container[int] = ()) -> None:
    """Start a job, stream the logs of all but the `quiet` ranks until it settles, end it, print the report and exit."""
    with _Interrupts() as interrupts:
        session = start()
        with job_of(session) as job:
            stream = _Stream(lambda: [log for log in session.logs() if log.rank not in quiet])
            _follow(session, stream, interrupts)
            if stopped := interrupts.came:
                session.note_interrupt()
        stream.copy(final=True)
        click.echo()
        code = conclude(job, json_path, strict)
    sys.exit(_INTERRUPTED if stopped else code)


class _Interrupts:
    """Notes Ctrl-C and SIGTERM instead of raising, so that no number of them costs the report."""

    def __init__(self) -> None:
        self._first = math.inf
        # SIGINT is ignored in a shell's background job, and stays so.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._before = {number: handler for number, handler in handlers.items() if handler is not signal.SIG_IGN}

    @property
    def came(self) -> bool:
        return self._first < math.inf

    def _note(self, *_: object) -> None:
        self._first = min(self._first, time.monotonic())
        if time.monotonic() - self._first > _PATIENCE:  # nobody reads our output, say
            os._exit(_INTERRUPTED)

    def __enter__(self) -> "_Interrupts":
        for number in self._before:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():  # one more, while Python exits, would change the exit code
            signal.signal(number, signal.SIG_IGN if self.came else handler)


def _follow(session: LiveSession, stream: "_Stream", interrupts: _Interrupts) -> None:
    reminded = reported = 0.0
    announced = set()
    while not interrupts.came:
        with session.changed:  # the monitor keeps the verdict up to date
            has_stopped = session.changed.wait_for(lambda: session.verdict.status != "running", _COPY_EVERY)
        if has_stopped and session.settle(0) and session.verdict.status != "paused":
            return
        stream.copy()
        if not has_stopped and time.monotonic() - reported < _REPORT_EVERY:
            continue
        report, reported = session.report(with_results=False), time.monotonic()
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
        if (size := log.size()) == self._offsets[log]:
            return []
        if size < self._offsets[log]:  # somebody truncated it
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
