"""The launcher's background threads. They keep the verdict up to date, and record what ranks cannot see themselves."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import psutil

from distdebug.diagnose.waits import Stall, Standstill, is_spinning, stalls, standstill
from distdebug.launcher import concluding, machine
from distdebug.launcher.idleness import Idleness
from distdebug.launcher.memory import MemoryWatch
from distdebug.launcher.stacks import StackTaker
from distdebug.launcher.workers import WorkerGroup
from distdebug.recording import events as ev
from distdebug.recording import nvml
from distdebug.views.session import Session

_ALERT_TICK = 0.05
_BUSY_TICK = 0.15
_IDLE_TICK = 0.5
_SAMPLE_EVERY = 0.5
_LOOK_AFTER = 1.0
"""How long ranks wait for a peer before the peer's stack is taken, and how often after that."""
_SHORTEST_STANDSTILL = 3.0
"""Over less time, ranks that only get no turn on a crowded machine would look idle."""
_STILL_FOR = 5.0
"""With no `hang_timeout`, how long all ranks have to be idle before the report says where they are."""
_LOST_EVENTS = (
    "The recording on disk is incomplete: the disk is full, a file is at its size limit, or the folder is gone. "
    "The ranks told the launcher directly instead. If a file was deleted, counts may be a little low."
)
_LOST_OUTPUT = "Some output is lost, because its log could not be written."


class Monitor:
    """Follows one worker group until `stop`. `on_tick` is called after each refresh of the verdict."""

    def __init__(
        self,
        session: Session,
        workers: WorkerGroup,
        stack_taker: Callable[[], StackTaker],
        hang_timeout: float | None,
        on_tick: Callable[[], None],
    ) -> None:
        self._session = session
        self._recording = session.recording
        self._workers = workers
        self._stack_taker = stack_taker
        self._hang_timeout = hang_timeout
        self._on_tick = on_tick
        self._stopped = threading.Event()
        self._exited: set[int] = set()
        self._has_restored = False
        self._memory = MemoryWatch()
        # A thread each, because taking a stack or asking NVML can be slow and must not delay a finding.
        loops = {
            "monitor": self._follow,
            "stall detector": self._look_at_stalls,
            "standstill detector": self._look_at_standstills,
            "sampler": self._sample_resources,
        }
        for name, loop in loops.items():
            threading.Thread(target=self._keep_running, args=(name, loop), daemon=True).start()

    def stop(self) -> None:
        with self._session.changed:
            self._stopped.set()
        self._workers.activity.set()

    def _keep_running(self, name: str, loop: Callable[[], None]) -> None:
        """Run a loop, and start it again after an error, which becomes a note."""
        while not self._stopped.is_set():
            with self._session.guard(name):
                loop()
            self._stopped.wait(_IDLE_TICK)

    def _append(self, event: ev.Event, run: int | None = None) -> None:
        """Record an event, unless the job was closed meanwhile or the run that it is about is over."""
        with self._session.changed:
            if not self._stopped.is_set() and run in (None, self._recording.run.run):
                self._session.append(event)

    # The verdict, and the ranks' exits

    def _follow(self) -> None:
        woken = measured = 0.0
        while not self._stopped.is_set():
            # A finding can come only after a reply, a death or a wait, so a job that just trains is read less often.
            alert = time.monotonic() - woken < 1 or any(rank.run.wait for rank in self._recording.ranks)
            idle = self._session.verdict.status != "running"
            if self._workers.activity.wait(_IDLE_TICK if idle else _ALERT_TICK if alert else _BUSY_TICK):
                woken = time.monotonic()
            elif time.monotonic() - measured >= (10 * _IDLE_TICK if idle else _BUSY_TICK):
                measured = time.monotonic()
                with self._session.guard("memory sampler"):
                    self._memory.measure(self._workers.processes())
            self._workers.activity.clear()
            self._record_exits()
            self._refresh()
            self._on_tick()

    def _refresh(self) -> None:
        """Read the recording, and add the end of any rank that replied but could not write that to disk."""
        recording = self._recording
        with self._session.changed:
            outcomes = self._workers.outcomes(range(len(self._workers.ranks)), timeout=0)
            self._session.refresh(routine=True)
            for rank, outcome in outcomes.items():
                moot = recording.ranks[rank].run.outcome or recording.interrupted or self._stopped.is_set()
                if outcome.ending and not moot:
                    self._session.reader.restore(rank, outcome.ending)
                    self._has_restored = True
                    self._session.refresh(force=True)
            self.report_losses()

    def report_losses(self) -> None:
        """Say what could not be written. The files no longer give the verdict then, so that is recorded as well."""
        recording, status = self._recording, self._session.verdict.status
        lost_events = self._has_restored or any(worker.cannot_write for worker in self._workers.ranks)
        lost_output = any(output.has_lost_output for output in self._workers.outputs)
        for is_lost, text in ((lost_events, _LOST_EVENTS), (lost_output, _LOST_OUTPUT)):
            if is_lost and (None, text) not in recording.notices:
                self._append(ev.Notice(text))
        if (
            lost_events
            and not self._stopped.is_set()
            and not (recording.concluded and recording.concluded.status == status)
        ):
            concluding.record(self._session)

    def _record_exits(self) -> None:
        start_error = self._workers.start_error
        for rank, worker in enumerate(self._workers.ranks):
            if rank in self._exited:
                continue
            if (code := worker.poll()) is not None:
                exited = ev.Exited(rank, code)
                with self._session.guard("account of a rank's death"):
                    self._add_cause(exited)
                self._append(exited)
            elif start_error and worker.ps is None:
                self._append(ev.Notice(f"Starting failed ({start_error!r}); run `distdebug doctor`."))
                self._append(ev.Exited(rank, 1))
            else:
                continue
            self._exited.add(rank)

    def _add_cause(self, exited: ev.Exited) -> None:
        if exited.code < 0:
            exited.signal = next((s.name for s in signal.Signals if s == -exited.code), f"signal {-exited.code}")
            with suppress(OSError):
                fault = self._session.folder.fault(exited.rank).read_text(errors="replace")
                exited.stack = self._stack_taker().files.parse_fault(fault)
        if exited.code == -signal.SIGKILL:
            exited.memory = self._memory.at_death_of(exited.rank)

    # The ranks that others wait for

    def _look_at_stalls(self) -> None:
        looked = 0.0
        while not self._stopped.wait(2 * _BUSY_TICK):
            with self._session.changed:
                if self._session.verdict.status != "running":
                    continue
                run, found = self._recording.run.run, self._stalls()
                now = time.time()
                expired = self._expired(found, now)
            awaited = {rank for stall in found if expired or now - stall.since >= _LOOK_AFTER for rank in stall.awaited}
            if awaited and (expired or now - looked >= _LOOK_AFTER):
                looked = now
                with self._session.guard("stack sampler"):
                    self._record_stacks(awaited, run, thorough=bool(expired))
            if expired:
                with self._session.read():  # the rank may have moved while its stack was taken
                    if limit := self._expired(self._stalls(), now):
                        self._append(ev.TimedOut(limit), run)

    def _expired(self, found: list[Stall], now: float) -> float | None:
        """Return the time limit that one of the stalls has passed. By default, that is an NCCL group's own timeout."""
        for stall in found:
            ranks = (self._recording.ranks[number] for number in stall.waiting)
            timeouts = (rank.groups[op.group.id].timeout for rank in ranks for op in rank.waits_for)
            limit = self._hang_timeout or min(filter(None, timeouts), default=None)
            if limit and now - stall.silent_since >= limit:
                return limit
        return None

    def _stalls(self) -> list[Stall]:
        """Return the stalls, except waits for a paused rank, which are never a hang."""
        ranks = self._recording.ranks
        return [s for s in stalls(self._recording) if not any(ranks[number].run.paused for number in s.awaited)]

    def _look_at_standstills(self) -> None:
        """Notice when no rank waits for an op, and none gets anywhere either."""
        limit = self._hang_timeout
        window = max(limit, _SHORTEST_STANDSTILL) if limit else _STILL_FOR
        idleness, before, sampled = Idleness(window), None, 0.0
        while not self._stopped.wait(_LOOK_AFTER):
            with self._session.changed:
                run, still = self._recording.run.run, self._standstill()
            if still is None or still != before:
                idleness, before = Idleness(window), still
                continue
            now, processes = time.time(), self._workers.processes()
            idle = idleness.measure({rank: processes[rank] for rank in still.ranks if rank in processes}, now)
            if not (now - still.since >= window if limit else idle.issuperset(still.ranks)):
                continue
            if now - sampled < window and not idle.issuperset(still.ranks):  # taking a stack slows a rank that works
                continue
            sampled = now
            self._record_stacks(set(still.ranks), run, thorough=False)
            if limit and self._is_stuck(still, idle):
                self._record_stacks(set(still.ranks), run, thorough=True)
                with self._session.read():  # a rank may have moved while the stacks were taken
                    if self._standstill() == still:
                        self._append(ev.TimedOut(limit), run)

    def _standstill(self) -> Standstill | None:
        return standstill(self._recording) if self._session.verdict.status == "running" else None

    def _is_stuck(self, still: Standstill, idle: set[int]) -> bool:
        """Ranks that all import, compile or prepare data hold nobody up, however long they take."""
        with self._session.read() as recording:
            samples = [recording.ranks[rank].run.current_sample for rank in still.ranks if rank not in idle]
            return bool(still.on_store) or all(it and is_spinning(recording, it.stack) for it in samples)

    def _record_stacks(self, ranks: set[int], run: int, *, thorough: bool) -> None:
        taker = self._stack_taker()
        processes = {rank: process for rank, process in self._workers.processes().items() if rank in ranks}
        for rank, (cpu, _) in machine.usage_over(0.15, processes).items():
            state = machine.activity(cpu, suspended=self._workers.ranks[rank].is_suspended)
            loaders = tuple(thread.stack for thread in taker.loader_stacks(rank)) if thorough else ()
            seen = ev.StackSample(rank, taker.main_stack(rank), state, loaders)
            last = self._recording.ranks[rank].run.sample
            if thorough or last is None or (last.stack, last.state) != (seen.stack, seen.state):
                self._append(seen, run)

    # CPU, memory and GPUs, for the timeline

    def _sample_resources(self) -> None:
        self._workers.started.wait()
        # Process objects of this thread's own, because cpu_percent measures from its last call on each.
        processes: dict[int, psutil.Process] = {}
        self._add_newcomers(processes)
        with nullcontext(0) if self._recording.manifest.simulated_gpus else nvml.session() as gpus:
            first = True  # comes early and whatever the ranks do, so that a short job has a sample too
            while not self._stopped.wait(_SAMPLE_EVERY / 5 if first else _SAMPLE_EVERY):
                usage = machine.usage(processes)
                if first or self._is_worth_sampling():
                    self._append(ev.Sampled(usage, nvml.read_all(gpus, processes)))
                first = False
                self._add_newcomers(processes)

    def _add_newcomers(self, processes: dict[int, psutil.Process]) -> None:
        for rank, process in self._workers.processes().items():
            with suppress(psutil.Error):
                if rank not in processes:
                    processes[rank] = psutil.Process(process.pid)
                    processes[rank].cpu_percent()

    def _is_worth_sampling(self) -> bool:
        """Sample while the job runs, and in the first seconds of a hang to show what the waiting ranks' GPUs read."""
        status, samples = self._session.verdict.status, self._recording.samples[-1:]
        waits = [rank.run.wait.since for rank in self._recording.ranks if rank.run.wait]
        return status == "running" or (status == "hung" and all(s.t < max(waits, default=0) + 2 for s in samples))
