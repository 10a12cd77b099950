"""`%distdebug` and `%%ranks`."""

import argparse
import re
import shlex
from functools import cache, partial
from typing import Any, NoReturn

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.display import display

from distdebug.errors import RankError, UsageError, shown_as
from distdebug.job import job_of, show_card
from distdebug.launcher.session import LiveSession, current_session, make_current, open_jobs
from distdebug.notebook import completion
from distdebug.notebook.cell_output import CellOutput, show_late_displays
from distdebug.notebook.jobs import NotebookJobs, notebook_jobs
from distdebug.options import FLAGS, MOST_RANKS, OPTIONS, Options, checked, some_ranks
from distdebug.rank.protocol import Look
from distdebug.text.syntax import is_python, keeping_lines
from distdebug.text.words import paragraphs
from distdebug.views.report import Report, setup

_UPDATE_EVERY = 0.3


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
        commands.add_parser(name, add_help=False).add_argument("job", nargs="?")
    commands.add_parser("use", add_help=False).add_argument("job")
    commands.add_parser("jobs", add_help=False)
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
    def __init__(self, shell: Any, jobs: NotebookJobs) -> None:
        super().__init__(shell)
        self._jobs = jobs
        self._last_used: tuple[LiveSession, int] | None = None
        """The job of the latest magic, and how often it had been restarted by then."""

    @line_magic
    def distdebug(self, line: str) -> None:
        """Control the ranks that %%ranks uses. JOB is a variable that holds a job, or a number from `jobs`.

        %distdebug start [-n RANKS] [--backend NAME] [--hang-timeout SECONDS] [--start-method spawn] [--out FOLDER]
                         [--simulate-gpus N] [--simulate-gpu-memory SIZE] [--pause-on KIND] [--silent-checks off]
        %distdebug status | interrupt | restart | stop [JOB]
        %distdebug jobs
        %distdebug use JOB
        """
        options = vars(_job_parser().parse_line(line))
        command, handle = options.pop("command") or "status", options.pop("job", None)
        if command == "jobs":
            return print(self._jobs.table())
        if command == "start":
            return self._start(Options.of(**options))
        session = self._jobs.find(handle) if handle else current_session()
        match command:
            case "use":
                self._use(session)
                print(f"%%ranks cells now run on {self._jobs.describe(session)}.")
            case "restart":
                session.restart()
                self._use(session)
                self._show_start(session)
            case "interrupt":
                display(session.interrupt())
            case "stop":
                session.close()
                print(f"Stopped {self._jobs.describe(session)}. The recording is in {session.location}")
            case _:
                display(job_of(session))
        return None

    def _start(self, options: Options) -> None:
        session, earlier = LiveSession(options), self._jobs.started
        self._jobs.started = session
        if earlier:  # running a notebook from the top again should not pile up ranks
            earlier.close()
        self._use(session)
        self._show_start(session)

    def _use(self, session: LiveSession) -> None:
        make_current(session)
        self._jobs.chosen, self._last_used = session, (session, session.restarts)

    def _show_start(self, session: LiveSession) -> None:
        if not session.recording.run.cell:
            return display(job_of(session))
        if (report := session.wait(None)).status != "ok":
            raise RankError(str(report))
        return print(f"Ready: {setup(session.recording)}. Recording in {session.location}")

    @cell_magic
    def ranks(self, line: str, cell: str) -> None:
        """Run the cell on every rank, or on some: `%%ranks 0,2` or `%%ranks 1-3`.

        A failure or a hang is an error of the cell. With --no-raise it is only shown.
        With --pause-on KIND or --pause-on LINE the ranks pause, and `distdebug.current().step()` goes on.
        """
        options = _cell_parser().parse_line(line)
        session = current_session()
        # The blank line stands for `%%ranks`, so that line numbers are those of the editor.
        target = session.cell("\n" + cell, f"In[{self._cell_number()}]", self._to_python)
        ranks = some_ranks(_parse_ranks(options.ranks), session.nproc)
        session.after_step = partial(show_late_displays, session)
        output = CellOutput(session, paragraphs(self._change_of_job(session), self._coming_interrupt(session)))
        try:
            with session.interruptible():
                session.submit(target, ranks, checked("pause_on", options.pause_on))
                while not session.settle(_UPDATE_EVERY):
                    if hasattr(self.shell, "kernel"):  # a terminal cannot change what it has shown
                        output.update()
            report = session.report(with_earlier=False)
            if report.status != "ok":  # each rank's answer comes after all that it has displayed
                session.workers.ask(Look(), ranks, _UPDATE_EVERY)
        finally:
            output.update(final=True)
        self._conclude(session, report, raises=not options.no_raise)

    def _conclude(self, session: LiveSession, report: Report, *, raises: bool) -> None:
        has_card = report.status == "hung" and hasattr(self.shell, "kernel")
        if has_card:
            show_card(session)
        if raises and report.status not in ("ok", "paused"):
            error = RankError(str(report))
            if has_card:
                shown_as(error, str(report).partition("\n")[0])
            raise error
        if not has_card and (report.status != "ok" or report.findings or report.notes):
            print(session.report(with_results=False, with_earlier=False))

    def _change_of_job(self, session: LiveSession) -> str:
        """Say so if a cell is about to run on other ranks than the user has reason to expect."""
        jobs, last, self._last_used = self._jobs, self._last_used, (session, session.restarts)
        if jobs.chosen not in open_jobs:
            jobs.chosen = session
        if jobs.chosen and jobs.chosen is not session:
            return (
                f"This cell runs on {jobs.describe(session)}, which was started later than the ranks of your earlier "
                f"cells.\nTo go back to those: `%distdebug use {jobs.handle(jobs.chosen)}`. "
                f"To stay: `%distdebug use {jobs.handle(session)}`."
            )
        if last and last[0] is not session:
            back = (
                f"`%distdebug use {jobs.handle(last[0])}` goes back to it" if last[0] in open_jobs else "it is closed"
            )
            return f"This cell runs on {jobs.describe(session)}. The last one ran on another job: {back}."
        was_restarted = last and last[1] != session.restarts
        return "The ranks have been restarted since the last cell, so its variables are gone." if was_restarted else ""

    def _coming_interrupt(self, session: LiveSession) -> str:
        run = session.recording.run
        if run.cell or session.verdict.status not in ("failed", "hung"):
            return ""
        job = self._jobs.variables().get(session, "distdebug.current()")
        return f"The cell first interrupts the launch, whose finding stays in {job}.report(run={run.run})."

    def _to_python(self, cell: str) -> str:
        return cell if is_python(cell) else keeping_lines(cell, self.shell.input_transformer_manager.transform_cell)

    def _cell_number(self) -> int:
        """Read the number from the history: IPython 9 raises its count before it runs a cell, and IPython 8 after."""
        return len(self.shell.history_manager.input_hist_raw) - 1


def register(shell: Any) -> None:
    shell.register_magics(RankMagics(shell, notebook_jobs() or NotebookJobs(shell)))
    if completion.rank_names not in shell.Completer.custom_matchers:
        shell.Completer.custom_matchers.append(completion.rank_names)
