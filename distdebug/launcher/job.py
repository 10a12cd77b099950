"""A running job, as the user holds it."""

import atexit
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from distdebug import settings
from distdebug.diagnose import Verdict
from distdebug.errors import UsageError
from distdebug.launcher import comparing, interrupting, profiling, recipes
from distdebug.launcher import options as check
from distdebug.launcher.crew import Crew, gather
from distdebug.launcher.stacks import StackTaker
from distdebug.launcher.stepping import Stepping
from distdebug.launcher.watch import Journal, Watch
from distdebug.rank import protocol as p
from distdebug.rank import shipping
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.reader import Reader
from distdebug.views.comparison import Comparison
from distdebug.views.placement import Placement
from distdebug.views.profile import Profile
from distdebug.views.report import Report
from distdebug.views.shards import Shard, Shards
from distdebug.views.stacks import Stacks
from distdebug.views.values import NoValue, Values

_EXIT_GRACE = 2.0
open_jobs: list["Job"] = []


class Job(Stepping):
    """Ranks on this machine. `distdebug.launch` and `distdebug.start` make one."""

    def __init__(self, folder: Folder, options: check.Options, target: p.Target | None) -> None:
        super().__init__(folder)
        self._options = options
        self._target = target
        self._reader = Reader(folder, live=True)
        self._journal = Journal(self._reader)
        self._commanding = threading.RLock()
        self._wake = threading.Event()
        self._epoch = 0
        self._cells: dict[str, tuple[str, str]] = {}
        self._begin()

    def wait(self, timeout: float | None = None) -> Report:
        """Block until the ranks finish, fail or hang. If `timeout` runs out first, the status is "running"."""
        with self._stoppable():
            self._settle(settings.seconds("timeout", timeout))
        return self.report()

    def run(
        self,
        code_or_function: str | Callable[[], Any],
        ranks: int | Iterable[int] | None = None,
        *,
        timeout: float | None = None,
        pause_on: str | Sequence[str] | None = None,
    ) -> Report:
        """Run code, or call a function, among the ranks' variables, and wait for it."""
        settings.seconds("timeout", timeout)
        if callable(code_or_function):
            self._submit(check.target_of(code_or_function, (), None)[0], ranks, pause_on)
        else:
            self._submit(self._cell(code_or_function), ranks, pause_on)
        return self.wait(timeout)

    def _go(self, order: p.Go, ranks: Any, timeout: float | None) -> Report:
        chosen = check.chosen_ranks(ranks, self.nproc)
        if self.wait(timeout).status != "paused":
            return self.report()
        self._require_ranks()
        self._depth = 0
        self._crew.ask(order, chosen, timeout=5)
        return self.wait(timeout)

    def placement(self) -> Placement:
        """The device and dtype of every model's tensors on each rank, with those on the wrong device marked."""
        if not self._closed:
            self._require_ranks()
            self._crew.ask(p.Survey(), range(self.nproc), timeout=10)
        return super().placement()

    def eval(self, expression: str, ranks: int | Iterable[int] | None = None, *, timeout: float = 5) -> Values:
        """Evaluate on each rank, in the user's frame where it is running, waiting or has failed."""
        parcels = self._evaluate(expression, ranks, timeout)
        values = {rank: NoValue(it.text) if it.failed else shipping.unwrap(it) for rank, it in parcels.items()}
        return self._labelled(
            Values(expression, values, {rank: (it.text, it.checksum) for rank, it in parcels.items()})
        )

    def compare(self, expression: str, ranks: int | Iterable[int] | None = None, *, timeout: float = 30) -> Comparison:
        """What differs between the ranks in a tensor, module, optimizer or state dict, and by how much."""
        replies = self._evaluate(expression, ranks, timeout, comparing.ELEMENTS_IN_ALL // self.nproc)
        for rank, reply in replies.items():
            if isinstance(reply, p.Parcel):
                raise UsageError(f"Cannot compare `{expression}`: on rank {rank}, {reply.text}.")
        return self._labelled(comparing.compare(expression, replies))

    def _evaluate(self, expression: str, ranks: Any, timeout: float, digest_budget: int = 0) -> dict[int, Any]:
        chosen = check.chosen_ranks(ranks, self.nproc)
        seconds = settings.seconds("timeout", timeout, zero=False) or threading.TIMEOUT_MAX - 1
        request = p.Evaluate(check.checked_code(expression, "eval"), seconds, self._depth, digest_budget)
        self._require_ranks()
        silence = p.Refusal("no answer: the rank holds the GIL or is stopped; see job.stacks()")
        replies = dict.fromkeys(chosen, silence) | self._crew.ask(request, chosen, seconds + 0.5)
        return {n: p.Parcel(it.reason, failed=True) if isinstance(it, p.Refusal) else it for n, it in replies.items()}

    def up(self, count: int = 1) -> Stacks:
        """Have `eval` use a calling frame. Returns the stacks from that frame outwards."""
        return self._move_frames(check.positive("count", count))

    def down(self, count: int = 1) -> Stacks:
        """Undo `up`."""
        return self._move_frames(-check.positive("count", count))

    def _move_frames(self, change: int) -> Stacks:
        stacks = self.stacks()
        deepest = max((len(ev.user_frames(thread.stack)) for thread in stacks.threads), default=0)
        self._depth = max(min(self._depth + change, deepest - 1), 0)
        return self._labelled(stacks._from_frame(self._depth))

    def shards(self, name: str = "", ranks: int | Iterable[int] | None = None) -> Shards:
        """Each rank's shard of the FSDP parameters whose path contains `name`. It issues no collective."""
        chosen = check.chosen_ranks(ranks, self.nproc)
        self._require_ranks()
        shards = []
        for rank, reply in self._crew.ask(p.ListShards(str(name)), chosen, timeout=30).items():
            if isinstance(reply, p.Refusal):
                raise UsageError(f"Rank {rank} could not list its shards: {reply.reason}.")
            for shard in reply:
                fields = vars(shard) | {"local": shard.local and shipping.unwrap(shard.local)}
                shards.append(Shard(rank, **fields))
        return self._labelled(Shards(shards))

    def push(self, /, **values: Any) -> None:
        """Define names on every rank: values, functions and classes."""
        shipment = check.pack(values, {f"`{name}`": value for name, value in values.items()})
        self._require_ranks()
        self._cells.update(shipment.cells)
        replies = self._crew.ask(p.Push(shipment), range(self.nproc), timeout=60)
        for rank in range(self.nproc):
            if reply := replies.get(rank, p.Refusal("it does not answer")):
                raise UsageError(f"Rank {rank} could not take the values: {reply.reason}.")
        self._journal.write(ev.RecipeAdded(recipes.of_push(values)))

    def stacks(self, *, native: bool = False) -> Stacks:
        """Where each rank is now, with its threads and DataLoader workers. `native` adds C++ frames."""
        recorded = super().stacks()
        if self._closed:
            return recorded
        self._require_ranks()
        with self._view() as recording:
            running = [rank.number for rank in recording.ranks if not recording.has_ended(rank)]
            running = running if not self._recovered else []
        return self._labelled(recorded._updated(self._stack_taker().take(running, native=native), running))

    def profile(self, seconds: float = 3, ranks: int | Iterable[int] | None = None) -> Profile:
        """Watch the ranks with py-spy for some whole seconds, and give a flame graph for each."""
        duration = math.ceil(settings.seconds("seconds", seconds, zero=False) or 3)
        chosen = {rank: self._crew.ranks[rank] for rank in check.chosen_ranks(ranks, self.nproc)}
        self._require_ranks()
        pids = {rank: process.ps.pid for rank, process in chosen.items() if process.ps and process.poll() is None}
        return self._labelled(Profile(profiling.profile(pids, duration, self._stack_taker().files)))

    def interrupt(self) -> Report:
        """Stop the running code, free blocked collectives and rebuild the groups. Cell variables survive."""
        with self._commanding:
            if not self._closed and not self._recovered and self.report().status != "ok":
                self._recover()
        return self.report()

    def restart(self) -> None:
        """Replace the ranks with fresh processes. A launch runs its target again."""
        with self._commanding:
            self.close()
            self._begin()
        for notify in self._on_restart:
            notify()

    def close(self) -> None:
        """End the ranks. The recording stays."""
        self._end(grace=_EXIT_GRACE if self._journal.verdict.status == "ok" else 0)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def _begin(self) -> None:
        self._epoch += 1
        self._crew = Crew(self._options, self._reader.folder, self._epoch, self._wake.set)
        self._closed = self._recovered = False
        self._journal.write(self._options.recorded())
        pauses = self._options.pause_on if self._target else frozenset()
        self._dispatch(self._target or p.Cell("start", ""), tuple(range(self.nproc)), pauses, fresh=True)
        self._watch = Watch(self._crew, self._journal, self._stack_taker, self._options.hang_timeout)
        self._watch.start(self._wake, self._end_if_done)
        open_jobs.append(self)

    def _cell(self, code: str, label: str = "", *, copy_result: bool = True) -> p.Cell:
        number = self._reader.recording.run.run
        unique = label if label and f"<{label}>" not in self._cells else f"{label or 'run'}#{number}"
        return p.Cell(unique, check.checked_code(code, "exec"), copy_result)

    def _submit(self, target: p.Target, ranks: Any, pause_on: Any) -> None:
        chosen = check.chosen_ranks(ranks, self.nproc)
        pauses = check.pause_kinds(pause_on) or self._options.pause_on
        with self._commanding:
            self._require_ranks()
            if self._reader.recording.run.fresh and self._target is None:
                self._settle(None)
            report = self.report()
            status = report.status
            if status == "running":
                raise UsageError("The ranks are still running: use job.wait() or job.interrupt() first.")
            if status == "paused":
                raise UsageError("The ranks are paused: use job.resume() or job.interrupt() first, or job.eval().")
            outcomes = self._finished_outcomes(report.results).values()
            grouped = all(outcome.has_group for outcome in outcomes)
            # After a failure, the next collective must not pair with one left over from it.
            if not self._recovered and (status != "ok" or not grouped) and not self._recover():
                return
            notes = self._reader.recording.notices if self._recovered else []
            if not (grouped and status == "ok") and len(chosen) < self.nproc:
                self._dispatch(p.Cell("start", ""), tuple(range(self.nproc)))  # a group needs every rank
                self._settle(None)
            self._dispatch(target, chosen, pauses)
            for note in (text for writer, text in notes if writer is None):
                self._journal.write(ev.Notice(note))

    def _dispatch(
        self, target: p.Target, ranks: tuple[int, ...], pauses: frozenset[str] = frozenset(), *, fresh: bool = False
    ) -> None:
        last = fresh and self._target is not None
        if isinstance(target, p.Function):
            self._cells.update(target.call.cells)
        elif isinstance(target, p.Cell):
            self._cells[f"<{target.label}>"] = (target.label, target.source)
        with self._journal.changed:
            number = self._reader.recording.run.run + 1
            self._journal.write(ev.RunStarted(number, ranks, not last, fresh, recipes.of_target(target)))
            self._recovered = False
            self._depth = 0
            self._results: dict[int, Any] = {}
            for rank, process in enumerate(self._crew.ranks):
                process.outcome = process.ask(p.Run(number, target, last, pauses)) if rank in ranks else None
        self._wake.set()

    def _settle(self, timeout: float | None) -> bool:
        """Returns whether the run has come to its end."""
        journal = self._journal
        with journal.changed:
            journal.refresh()
            settled = journal.changed.wait_for(lambda: journal.verdict.status != "running", timeout)
        self._end_if_done()
        return settled

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        """Jupyter's stop button interrupts the ranks, and still stops the cell."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def _recover(self) -> bool:
        self._require_ranks()
        with self._journal.changed:
            self._journal.write(ev.Interrupted(midway=self._journal.verdict.status in ("running", "paused")))
            messages = interrupting.open_receives(self._reader.recording)
        self._epoch += 1
        recovery = interrupting.recover(self._crew, self._epoch, messages)
        for rank in recovery.unfreed:
            stack = self._stack_taker().main_stack(rank)
            self._journal.write(ev.InterruptFailed(rank, stack, self._crew.ranks[rank].is_suspended))
        for note in recovery.notes:
            self._journal.write(ev.Notice(note))
        self._recovered = recovery.rebuilt
        return recovery.rebuilt

    def _require_ranks(self) -> None:
        """Wait until the processes are up, so that time limits do not count their start."""
        gather({number: rank.up for number, rank in enumerate(self._crew.ranks)}, timeout=None)
        if self._closed:
            keep = "To keep ranks after a good run, use distdebug.start() and job.run(), or end with breakpoint()."
            finished = self._target is not None and self._journal.verdict.status == "ok"
            raise UsageError(f"The job's ranks have ended: job.restart() gives fresh ones. {keep * finished}".strip())

    def _end_if_done(self) -> None:
        if self._journal.verdict.status == "ok" and not self._reader.recording.run.cell:
            with self._commanding:
                if self._journal.verdict.status == "ok":  # a restart may have come first
                    self.close()

    def _end(self, grace: float) -> None:
        with self._commanding:
            if self._closed:
                return
            self._closed = True
            self._watch.stop()
            self._journal.write(ev.Closed())
            self._crew.end(grace)
            open_jobs.remove(self)

    def _stack_taker(self) -> StackTaker:
        return StackTaker(self._crew, dict(self._cells), self._reader.recording.sources)

    @contextmanager
    def _view(self) -> Iterator[Recording]:
        with self._journal.changed:
            self._journal.refresh()
            yield self._reader.recording

    def _verdict(self) -> Verdict:
        return self._journal.verdict

    def _returned(self, reprs: dict[int, str]) -> dict[int, Any]:
        for rank, outcome in self._finished_outcomes(reprs).items():
            if rank not in self._results and outcome.result is not None:
                self._results[rank] = shipping.unwrap(outcome.result)
        return {rank: self._results.get(rank, text) for rank, text in reprs.items()}

    def _finished_outcomes(self, finished: Iterable[int]) -> dict[int, p.Outcome]:
        """A rank records its end just before it replies, so these replies are on their way."""
        return self._crew.outcomes(finished, timeout=60)

    def _actions(self) -> dict[str, Callable[..., object]]:
        running = {} if self._closed else {"Interrupt": self.interrupt, "Restart": self.restart, "Close": self.close}
        paused = self._step_actions() if self._journal.verdict.status == "paused" else {}
        return {**paused, **running} or {"Restart": self.restart}


@atexit.register
def _close_all() -> None:
    for job in list(open_jobs):
        job.close()


os.register_at_fork(after_in_child=open_jobs.clear)
