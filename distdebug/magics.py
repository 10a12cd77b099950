"""`%distdebug` and `%%ranks`."""

import argparse
import json
import re
import shlex
from functools import cache
from typing import Any, NoReturn

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.display import display

from distdebug.errors import RankError, UsageError
from distdebug.job import job_of
from distdebug.launcher.session import LiveSession, current_session
from distdebug.options import FLAGS, MOST_RANKS, OPTIONS, Options, checked, some_ranks
from distdebug.rank.protocol import Bundle
from distdebug.text.words import capital, group_ranks, paragraphs, who
from distdebug.views import logs
from distdebug.views.report import setup

_UPDATE_EVERY = 0.3
_CELL_ROWS = 200


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}.")

    def parse_line(self, line: str) -> argparse.Namespace:
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            self.error(str(error).lower())
        return self.parse_args(words)


def _job_parser() -> _Parser:
    parser = _Parser("%distdebug", add_help=False)
    commands = parser.add_subparsers(dest="command")
    start = commands.add_parser("start", add_help=False)
    start.add_argument("-n", "--nproc", "--nproc-per-node", type=int, default=2)
    for name, flag in FLAGS.items():
        start.add_argument(flag, type=OPTIONS[name].flag_type)
    for name in ("status", "interrupt", "restart", "stop"):
        commands.add_parser(name, add_help=False)
    return parser


@cache
def _cell_parser() -> _Parser:
    parser = _Parser("%%ranks", add_help=False)
    parser.add_argument("ranks", nargs="*")
    parser.add_argument("--pause-on", action="append")
    parser.add_argument("--no-raise", action="store_true")
    return parser


def _parse_ranks(words: list[str]) -> list[int] | None:
    ranks: list[int] = []
    for piece in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", piece)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"%%ranks takes ranks such as 0,2 or 1-3, not {piece!r}.")
        ranks += range(int(match[1]), int(match[2] or match[1]) + 1)[: MOST_RANKS + 1]
    return ranks or None


@magics_class
class RankMagics(Magics):
    _started: LiveSession | None = None

    @line_magic
    def distdebug(self, line: str) -> None:
        """Control the ranks that %%ranks uses.

        %distdebug start [-n RANKS] [--backend NAME] [--hang-timeout SECONDS] [--start-method spawn] [--out FOLDER]
                         [--simulate-gpus N] [--simulate-gpu-memory SIZE] [--pause-on KIND] [--silent-checks off]
        %distdebug status | interrupt | restart | stop
        """
        options = vars(_job_parser().parse_line(line))
        command = options.pop("command") or "status"
        session = LiveSession(Options.of(**options)) if command == "start" else current_session()
        if command == "start":
            # Running a notebook from the top again should not pile up ranks.
            if self._started is not None:
                self._started.close()
            self._started = session
        if command == "restart":
            session.restart()
        if command in ("start", "restart") and session.target is None:
            report = session.wait(None)
            if report.status != "ok":
                raise RankError(str(report))
            print(f"Ready: {setup(session.recording)}. Recording in {session.location}")
        elif command == "interrupt":
            display(session.interrupt())
        elif command == "stop":
            session.close()
            print(f"Stopped. The recording is in {session.location}")
        else:
            display(job_of(session))

    @cell_magic
    def ranks(self, line: str, cell: str) -> None:
        """Run the cell on every rank, or on some: `%%ranks 0,2` or `%%ranks 1-3`.

        A failure or a hang is an error of the cell. With --no-raise it is only shown.
        With --pause-on KIND the ranks pause, and `distdebug.current().step()` goes on.
        """
        options = _cell_parser().parse_line(line)
        session = current_session()
        output = _CellOutput(session, live=hasattr(self.shell, "kernel"))
        # The blank line stands for `%%ranks`, so that line numbers are those of the editor.
        target = session.cell("\n" + cell, f"In[{self._cell_number()}]", copy_result=False)
        ranks = some_ranks(_parse_ranks(options.ranks), session.nproc)
        with session.interruptible():
            try:
                session.submit(target, ranks, checked("pause_on", options.pause_on))
                while not session.settle(_UPDATE_EVERY):
                    output.update()
            finally:
                output.update(final=True)
        report = session.report()
        _show({rank: outcome.displays for rank, outcome in session.outcomes(report.results).items()})
        if report.status not in ("ok", "paused") and not options.no_raise:
            raise RankError(str(report))
        if report.status != "ok" or report.findings or report.notes:
            print(session.report(with_results=False))

    def _cell_number(self) -> int:
        """Read the number from the history: IPython 9 raises its count before it runs a cell, and IPython 8 after."""
        return len(self.shell.history_manager.input_hist_raw) - 1


class _CellOutput:
    """What the ranks print during one cell, as one plain-text output that is updated in place."""

    def __init__(self, session: LiveSession, *, live: bool) -> None:
        self._session = session
        self._live = live
        self._logs = session.logs()
        self._start = {log.rank: log.size() for log in self._logs}
        self._handle: Any = None
        self._text = ""

    def update(self, *, final: bool = False) -> None:
        if not (self._live or final):
            return
        if final and not self._text and all(log.size() == self._start[log.rank] for log in self._logs):
            return
        page = logs.page(self._logs, _CELL_ROWS, start=self._start)
        lines = [row.labelled() for row in page.rows]
        if page.earlier:
            lines.insert(0, "… earlier lines: `%distdebug status` or distdebug.current().logs(rank)")
        waiting = ""
        if not final:
            report = self._session.report(with_results=False)
            waiting = paragraphs(*map(str, report.findings), *map(capital, report.notes))
        text = paragraphs("\n".join(lines), waiting)
        if text == self._text:
            return
        self._text = text
        if self._handle is None:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)


def _show(displays: dict[int, list[Bundle]]) -> None:
    for index in range(max(map(len, displays.values()), default=0)):
        shown = {rank: bundles[index] for rank, bundles in displays.items() if index < len(bundles)}
        for ranks, bundle in group_ranks(shown, _appearance):
            if len(bundle) == 1:
                text = bundle["text/plain"]
                display({"text/plain": f"{who(ranks)}:{chr(10) if chr(10) in text else ' '}{text}"}, raw=True)
            else:
                display({"text/plain": f"{who(ranks)}:"}, raw=True)
                display(bundle, raw=True)


def _appearance(bundle: Bundle) -> str:
    """Return a key for grouping ranks. A rich object's repr is left out, because it often holds an address."""
    return json.dumps({mime: data for mime, data in bundle.items() if mime != "text/plain"} or bundle, sort_keys=True)
