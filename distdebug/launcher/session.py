"""The owner of a running job: its processes, its monitor and what it has been told to run."""

import atexit
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distdebug.diagnose.findings import Finding
from distdebug.errors import UsageError, shown_as
from distdebug.launcher import breakpoints, concluding, definitions, interrupting, machine, repro, targets
from distdebug.launcher.monitor import Monitor
from distdebug.launcher.stacks import StackTaker
from distdebug.launcher.workers import LaunchedWorkers, WorkerGroup, gather
from distdebug.options import PAUSE_KINDS, RECORDED, Options
from distdebug.rank import protocol as p
from distdebug.rank import shipping
from distdebug.rank.autoreload import autoreloads
from distdebug.rank.output import write_line
from distdebug.recording import environment, folder
from distdebug.recording import events as ev
from distdebug.text.words import printable
from distdebug.views import stepping
from distdebug.views.placement import Placement
from distdebug.views.report import Report
from distdebug.views.session import Session
from distdebug.views.stacks import MAIN, Stacks

_EXIT_GRACE = 2.0
_JOIN_GROUP = p.Cell("start", "")
"""An empty cell. Like any cell, it makes the ranks create their process group if they have none."""
_RESTARTED = "--- distdebug: the ranks were restarted ---"
_numbers = itertools.count(1)
open_jobs: list["LiveSession"] = []
"""The current job comes last."""


class LiveSession(Session):
    """Starts the ranks in the background. With a `target` they run it, and without one they wait for cells."""

    workers: WorkerGroup
    _is_following = False
    """Whether `workers` are the ranks of the recording's latest run."""
    after_step: Callable[[], None] | None = None
    """Shows what a paused `%%ranks` cell has displayed during a step."""
    joins_at_exit = False
    """Whether this process waits for running ranks before it exits, as multiprocessing does for its children."""
    pack_again: Callable[[], p.Target] | None = None
    """Packs a launched function as the notebook defines it now."""

    def __init__(self, options: Options, target: p.Target | None = None, name: str = "cells") -> None:
        machine.check_supports(options)
        options = replace(options, pause_on=breakpoints.resolved(options.pause_on, target, {}))
        gpus = {"simulated_gpus": options.simulate_gpus, "shared_gpus": machine.shared_gpus(options)}
        super().__init__(folder.create(options.out, options.nproc, printable(name), **gpus), live=True)
        self.reader.journal_limit = options.bytes_for_each_rank
        self.number = next(_numbers)
        self.restarts = 0
        self.options = options
        self.target = target
        self._commanding = threading.RLock()
        self._epoch = 0
        self._cells: dict[str, tuple[str, str]] = {}
        self._lent: list[Any] = []
        """The owners of the semaphores and shared memory that were sent to the ranks, which must outlive them."""
        self._start()

    def _start(self) -> None:
        options = self.options
        self._epoch += 1
        self._closed = False
        self._definitions: dict[int, definitions.Sent] = {}
        """The notebook's functions and classes that these ranks have been sent, by token."""
        configured = environment.configured({name: getattr(options, name) for name in RECORDED}, dict(options.env))
        self.append(repro.with_variables(configured))
        self._start_ranks()
        open_jobs.append(self)

    def _start_ranks(self) -> None:
        shared_gpus = self.recording.manifest.shared_gpus
        self.workers = LaunchedWorkers(self.options, self.folder, self._epoch, shared_gpus, p.is_spawned(self.target))
        pauses = self.options.pause_on if self.target else frozenset()
        self._dispatch(self.target or _JOIN_GROUP, self._all_ranks, pauses, fresh=True)
        self._expect_breakpoint(pauses)
        self._start_monitor()

    def _start_monitor(self) -> None:
        self._is_following = True
        self._monitor = Monitor(self, self.workers, self.stack_taker, self.options.hang_timeout, self._on_tick)

    def _on_tick(self) -> None:
        self._close_if_finished()

    def _take_unwritten(self) -> list[tuple[int, ev.Event]]:
        queues = enumerate(worker.unwritten for worker in self.workers.ranks) if self._is_following else ()
        return [(rank, queue.popleft()) for rank, queue in queues for _ in range(len(queue))]

    def _on_settled(self) -> None:
        for output in self.workers.outputs if self._is_following else ():
            output.catch_up()

    @property
    def _all_ranks(self) -> tuple[int, ...]:
        return tuple(range(self.nproc))

    # Running code

    def cell(self, code: str, label: str = "", to_python: Callable[[str], str] | None = None) -> p.Cell:
        """Check code, and give it a label that no earlier cell has. With `to_python`, it is an IPython cell."""
        unique = label if label and f"<{label}>" not in self._cells else f"{label or 'run'}#{self.recording.run.run}"
        return p.Cell(unique, targets.checked_code(code, "exec", to_python or str), ipython=bool(to_python))

    def submit(self, target: p.Target, ranks: tuple[int, ...], pause_on: frozenset[str]) -> None:
        """Start a cell or a function on idle ranks, after recovering from an earlier failure if there was one."""
        with self._commanding:
            self.require_ranks()
            pause_on = pause_on and self.resolved(pause_on, target)
            if self.recording.run.fresh and self.recording.run.cell:
                self.settle(None)
            with self.read() as recording:
                status, findings = self.verdict.status, self.verdict.findings
                finished = [rank.number for rank in recording.ranks if isinstance(rank.run.outcome, ev.Finished)]
            if status == "running":
                raise UsageError("The ranks are still running: use job.wait() or job.interrupt() first.")
            if status == "paused":
                raise UsageError("The ranks are paused: use job.resume() or job.interrupt() first, or job.eval().")
            replies = self.outcomes(finished).values()
            healthy = status == "ok" and all(each.has_group for each in replies)
            # After a failure, the next collective must not pair with one left over from it.
            if not self._recovered and not healthy and not self._recover():
                return
            self._keep_fault(findings)
            notices = self.recording.notices if self._recovered else []
            if not healthy and len(ranks) < self.nproc:
                self._dispatch(_JOIN_GROUP, self._all_ranks)  # a group needs every rank
                self.settle(None)
            self._dispatch(target, ranks, pause_on or self.options.pause_on)
            self._expect_breakpoint(pause_on)
            for text in (text for writer, text in notices if writer is None):
                self.append(ev.Notice(text))

    def _keep_fault(self, findings: list[Finding]) -> None:
        """Record what was wrong with the run that the next one takes the place of in reports."""
        if faults := [finding for finding in findings if finding.severity != "info"]:
            run = self.recording.run
            name = self.recording.manifest.target if run.fresh else run.recipe.name if run.recipe else ""
            self.append(ev.Faulted(run.run, name or f"run {run.run}", faults[0].summary, run.fresh))

    def _dispatch(
        self, target: p.Target, ranks: tuple[int, ...], pauses: frozenset[str] = frozenset(), *, fresh: bool = False
    ) -> None:
        last = fresh and self.target is not None
        redefined = definitions.changed(self._definitions)
        sent = self._note_sent(target.call) if isinstance(target, p.Function) else {}
        renewed = {each.definition.__qualname__ for each in sent.values()}
        redefined = {token: name for token, name in redefined.items() if name not in renewed}
        if isinstance(target, p.Cell):
            self._cells[f"<{target.label}>"] = (target.label, target.source)
        with self.changed:
            number = self.recording.run.run + 1
            self._failures.clear()
            self.append(ev.RunStarted(number, ranks, not last, fresh, repro.of_target(target)))
            self._recovered = False
            self.frame_depth = 0
            self._copied: dict[int, Any] = {}
            command = p.Run(number, target, last, pauses, autoreloads(), redefined)
            for rank, worker in enumerate(self.workers.ranks):
                worker.shown.clear()
                worker.outcome = worker.ask(command) if rank in ranks else None
            self._warn_of_old_code(sent)
        self.workers.activity.set()

    def _note_sent(self, shipment: p.Shipment) -> dict[int, definitions.Sent]:
        self._cells.update(shipment.cells)
        self._lent += shipment.handles.owners
        sent = definitions.as_sent(shipping.definitions_in(shipment))
        self._definitions.update(sent)
        return sent

    def _warn_of_old_code(self, sent: dict[int, definitions.Sent]) -> None:
        for name in definitions.changed(sent).values():
            why = "something that they were sent was made from it earlier, and has to be made again"
            self.append(ev.Notice(f"The notebook has redefined `{name}`, but the ranks run the old code: {why}."))

    def push(self, values: Mapping[str, Any]) -> None:
        shipment = targets.pack(values, {f"`{name}`": value for name, value in values.items()})
        self._note_sent(shipment)
        replies = self.ask(p.Push(shipment), self._all_ranks, timeout=60)
        for rank in self._all_ranks:
            if reply := replies.get(rank, p.Refusal("it does not answer")):
                raise UsageError(f"Rank {rank} could not take the values: {reply.reason}.")
        self.append(ev.RecipeAdded(repro.of_push(values)))

    # Pausing

    def go(self, order: ev.Order, ranks: tuple[int, ...], timeout: float | None) -> Report:
        """Wait for a pause, send the ranks on, and wait again. The report has what they printed on the way."""
        if self.wait(timeout).status != "paused":
            if order.goal == "end" and self.recording.missed_goal and not self._closed:
                self.append(order)  # which lets the ranks exit
                return self.wait(timeout)
            return self.report()
        self.frame_depth, printed = 0, {log.rank: log.size() for log in self.logs()}
        with self.read() as recording:
            order.from_breakpoint = stepping.at_breakpoint(recording)
            self.append(order)
        self.ask(p.Go(order), ranks, timeout=5)
        report = self.wait(timeout)
        if self.after_step and report.status != "running" and timeout != 0:
            self.after_step()
        if report.status == "failed":  # the logs end in a raw traceback, which the finding tells better
            return report
        return self.labelled(replace(report, _output=stepping.output_since(self.logs(), printed)))

    def resolved(self, pause_on: Iterable[str], target: p.Target | None = None) -> frozenset[str]:
        with self.read() as recording:
            files = [os.path.join(self.workers.root, name) for name in recording.sources]
        return breakpoints.resolved(pause_on, target or self.target, dict(self._cells.values()), files)

    def break_at(self, lines: Iterable[str]) -> None:
        """Replace the lines to stop at, in this run and in later ones."""
        places = self.resolved(lines)
        self.options = replace(self.options, pause_on=self.options.pause_on.intersection(PAUSE_KINDS) | places)
        if not self._closed:
            self.ask(p.BreakAt(places), self._all_ranks, timeout=5)

    def _expect_breakpoint(self, pause_on: frozenset[str]) -> None:
        """Make a line the run's goal, so that the report says so if no rank comes to it."""
        if pause_on and pause_on.isdisjoint(PAUSE_KINDS):
            self.append(ev.Order("place", place=min(pause_on)))

    # Waiting

    def wait(self, timeout: float | None) -> Report:
        with self.interruptible():
            self.settle(timeout)
        return self.report(with_earlier=False)

    def settle(self, timeout: float | None) -> bool:
        """Wait until the status is no longer "running". Returns False if the time ran out first."""
        with self.changed:
            self.refresh(routine=True)
            settled = self.changed.wait_for(lambda: self.verdict.status != "running", timeout)
            if settled and self._is_following:  # the caller may open the recording before the monitor's next turn
                self._monitor.report_losses()
        self._close_if_finished()
        return settled

    def outcomes(self, finished: Iterable[int]) -> dict[int, p.Outcome]:
        """Return the replies of finished ranks. A rank records its end just before it replies, so the wait is short."""
        return self.workers.outcomes(finished, timeout=60)

    def _results(self, reprs: dict[int, str]) -> dict[int, Any]:
        for rank, outcome in self.outcomes(reprs).items():
            if rank not in self._copied and outcome.result is not None:
                self._copied[rank] = shipping.unwrap(outcome.result)
        return {rank: self._copied.get(rank, text) for rank, text in reprs.items()}

    # Asking the ranks

    def require_ranks(self) -> None:
        """Wait until the processes are up, so that time limits do not count their start. Raises if they have ended."""
        gather({number: worker.up for number, worker in enumerate(self.workers.ranks)}, timeout=None)
        if self._closed:
            keep = "To keep ranks after a good run, use distdebug.start() and job.run(), or end with breakpoint()."
            finished = self.target is not None and self.verdict.status == "ok"
            raise UsageError(f"The job's ranks have ended: job.restart() gives fresh ones. {keep * finished}".strip())

    def ask(self, command: p.Command, ranks: Iterable[int], timeout: float) -> dict[int, Any]:
        self.require_ranks()
        return self.workers.ask(command, ranks, timeout)

    def placement(self) -> Placement:
        if not self._closed:
            self.ask(p.Survey(), self._all_ranks, timeout=10)
        return super().placement()

    def stack_taker(self) -> StackTaker:
        return StackTaker(self.workers, dict(self._cells), self.recording.sources, self.options.libraries)

    def stacks(self, *, native: bool = False) -> Stacks:
        """Take the stacks of the ranks that are running code, and use the recorded ones for the rest."""
        recorded = super().stacks()
        if self._closed:
            return recorded
        self.require_ranks()
        with self.read() as recording:
            running = [rank.number for rank in recording.ranks if not (self._recovered or recording.has_ended(rank))]
        taken = self.stack_taker().take(running, native=native)
        threads = [thread for thread in recorded.threads if thread.rank not in running] + taken.threads
        return self.labelled(Stacks(sorted(threads, key=lambda thread: thread.rank), taken.notes, self.blamed))

    def move_frame(self, change: int) -> Stacks:
        """Change which of the user's frames `eval` uses, and return each rank's stack down to that frame."""
        threads = {thread.rank: thread for thread in self.stacks().threads if thread.name == MAIN}
        with self.read() as recording:
            for rank in recording.ranks if self.verdict.status == "paused" else ():
                if (pause := rank.run.paused) and (main := threads.get(rank.number)):
                    threads[rank.number] = replace(main, name=pause.thread or MAIN, stack=rank.sites[pause.site])
        users = [replace(thread, stack=ev.user_frames(thread.stack)) for thread in threads.values()]
        deepest = max((len(thread.stack) for thread in users), default=0)
        depth = self.frame_depth = max(min(self.frame_depth + change, deepest - 1), 0)
        return self.labelled(Stacks([replace(it, stack=it.stack[: max(len(it.stack) - depth, 1)]) for it in users]))

    # Stopping the ranks

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Make Jupyter's stop button interrupt the ranks as well as the cell."""
        try:
            yield
        except KeyboardInterrupt as error:
            self.interrupt()
            shown_as(error, str(self.report(with_results=False, with_earlier=False)))
            raise

    def interrupt(self) -> Report:
        with self._commanding:
            if not self._closed and not self._recovered and self.report().status != "ok":
                self._recover()
        return self.report()

    def note_interrupt(self) -> None:
        """Record where an interrupt finds the ranks, for a job that is about to be closed and not recovered."""
        with self.guard("stack sampler"):
            explained = any(finding.severity == "error" for finding in self.verdict.findings)
            if self.verdict.status == "running" and not (explained or self._closed):
                interrupting.record(self, self.stack_taker(), thorough=True)

    def _recover(self) -> bool:
        self.require_ranks()
        self._epoch += 1
        self._recovered = interrupting.recover(self, self.workers, self._epoch, self.stack_taker)
        return self._recovered

    def restart(self) -> None:
        with self._commanding:
            problem = None
            try:
                self.target = self.pack_again() if self.pack_again else self.target
            except UsageError as error:
                problem = ev.Notice(f"The restart runs the old code, as it was first launched. {error}")
            self.close()
            concluding.set_status(self.folder, None)
            self.restarts += 1
            for rank in self._all_ranks:
                write_line(self.folder, rank, _RESTARTED)
            self._start()
            if problem:
                self.append(problem)
        for notify in self.on_restart:
            notify()

    def close(self) -> None:
        with self._commanding:
            if self._closed:
                return
            with self.changed:
                self._closed = True
            grace = _EXIT_GRACE if self.verdict.status == "ok" else 0
            self._monitor.stop()
            with self.guard("recording"):
                self.append(ev.Closed())
                concluding.record(self)
                concluding.set_status(self.folder, self.verdict.status)
            self._is_following = False
            self.workers.end(grace)
            open_jobs.remove(self)

    def _close_if_finished(self) -> None:
        """End the ranks of a launch that went well. After a cell, a failure or a step too far, they stay."""
        if self.verdict.status == "ok" and not (self.recording.run.cell or self.recording.missed_goal):
            with self._commanding:
                if self.verdict.status == "ok":  # a restart may have come first
                    self.close()


def make_current(session: LiveSession) -> None:
    open_jobs.sort(key=lambda each: each is session)


def current_session() -> LiveSession:
    if not open_jobs:
        raise UsageError("No job is open: start ranks with `%distdebug start -n 2` or distdebug.start(2).")
    return open_jobs[-1]


@atexit.register
def _close_all() -> None:
    for session in list(open_jobs):
        if session.joins_at_exit and session.verdict.status == "running":
            report = session.wait(None)
            if report.status != "ok":
                print(report, file=sys.stderr)
        session.close()


os.register_at_fork(after_in_child=open_jobs.clear)
