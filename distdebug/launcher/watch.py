"""Keeps a job's recording and verdict up to date, and records what only the launcher can see."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import psutil

from distdebug.diagnose import Verdict, assess
from distdebug.diagnose.waits import Stall, stalls
from distdebug.launcher import machine, sampling
from distdebug.launcher.crew import Crew
from distdebug.launcher.stacks import StackTaker
from distdebug.rank.protocol import Outcome
from distdebug.recording import events as ev
from distdebug.recording.reader import Reader

_ALERT_TICK = 0.05
_BUSY_TICK = 0.15
_IDLE_TICK = 0.5
_LOOK_AFTER = 1.0
"""How long ranks wait for a peer before it is asked where it is, and how often after that."""


class Journal:
    """The launcher's side of a recording. `changed` guards it, and is notified of each new verdict."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.changed = threading.Condition()
        self.verdict = Verdict("running")

    def write(self, event: ev.Event) -> None:
        with self.changed:
            self.refresh()
            event.t = time.time()  # after all that has been read
            self.reader.append(event)
            # A sample changes no verdict, and judging a long hung run again is not cheap.
            self.refresh(force=not isinstance(event, ev.Sampled))

    def refresh(self, *, force: bool = False) -> None:
        with self.changed:
            # Time alone changes a verdict only once there is a finding or a pause.
            ticking = self.verdict.status == "running" and (
                self.verdict.findings or any(rank.run.paused for rank in self.reader.recording.ranks)
            )
            if self.reader.poll() or force or ticking:
                self.verdict = assess(self.reader.recording, time.time())
                self.changed.notify_all()


class Watch:
    def __init__(
        self, crew: Crew, journal: Journal, stacks: Callable[[], StackTaker], hang_timeout: float | None
    ) -> None:
        self._crew = crew
        self._journal = journal
        self._recording = journal.reader.recording
        self._stacks = stacks
        self._hang_timeout = hang_timeout
        self._stopping = threading.Event()
        self._exits: set[int] = set()
        self._memory: dict[int, tuple[int, int]] = {}
        self._available = machine.available_memory()
        self._oom_kills = machine.oom_kills()
        self._threads: list[threading.Thread] = []

    def start(self, wake: threading.Event, on_verdict: Callable[[], None]) -> None:
        self._wake = wake
        simulated = bool(self._recording.manifest.simulated_gpus)
        sampler = (self._crew, simulated, self._is_worth_sampling, self._write, self._stopping)
        self._threads = [
            threading.Thread(target=self._follow, args=(on_verdict,), daemon=True),
            # Apart, because taking a stack can be slow and must not delay a finding.
            threading.Thread(target=self._look_at_stalls, daemon=True),
            threading.Thread(target=sampling.sample, args=sampler, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _is_worth_sampling(self) -> bool:
        """While it runs, and for the first seconds of a hang, which show what the waiting ranks' GPUs read."""
        status, samples = self._journal.verdict.status, self._recording.samples[-1:]
        waits = [rank.run.wait.since for rank in self._recording.ranks if rank.run.wait]
        return status == "running" or (status == "hung" and all(s.t < max(waits, default=0) + 2 for s in samples))

    def stop(self) -> None:
        with self._journal.changed:
            self._stopping.set()
        self._wake.set()

    def _write(self, event: ev.Event, run: int | None = None) -> None:
        with self._journal.changed:
            if not self._stopping.is_set() and run in (None, self._recording.run.run):
                self._journal.write(event)

    def _follow(self, on_verdict: Callable[[], None]) -> None:
        woken = measured = 0.0
        while not self._stopping.is_set():
            # A finding can come only after a reply, a death or a wait, so a job that just trains is read less often.
            alert = time.monotonic() - woken < 1 or any(rank.run.wait for rank in self._recording.ranks)
            idle = self._journal.verdict.status != "running"
            if self._wake.wait(_IDLE_TICK if idle else _ALERT_TICK if alert else _BUSY_TICK):
                woken = time.monotonic()
            elif time.monotonic() - measured >= (10 * _IDLE_TICK if idle else _BUSY_TICK):
                measured = time.monotonic()
                self._sample_memory()
            self._wake.clear()
            self._notice_exits()
            with self._journal.changed:
                outcomes = self._crew.outcomes(range(len(self._crew.ranks)), timeout=0)
                self._journal.refresh()
                self._make_up_for_lost_endings(outcomes)
            on_verdict()

    def _make_up_for_lost_endings(self, outcomes: dict[int, Outcome]) -> None:
        recording = self._recording
        for rank, outcome in outcomes.items():
            moot = recording.ranks[rank].run.outcome or recording.interrupted or self._stopping.is_set()
            if outcome.ending and not moot:
                self._journal.reader.restore(rank, outcome.ending)
                self._write(ev.Notice("The recording is incomplete: its disk is full, or its folder is gone."))

    def _sample_memory(self) -> None:
        self._available = machine.available_memory()
        for number, rank in enumerate(self._crew.ranks):
            with suppress(psutil.Error):
                if rank.ps and rank.exit_code is None and (resident := rank.ps.memory_info().rss):
                    first, last = self._memory.get(number, (resident, 0))
                    # A dying process shrinks, and the figure that matters is the one from before.
                    self._memory[number] = (first, max(resident, last * 9 // 10))

    def _notice_exits(self) -> None:
        failed_to_start = self._crew.start_error
        for number, rank in enumerate(self._crew.ranks):
            if number in self._exits:
                continue
            if (code := rank.poll()) is not None:
                self._write(self._exit_of(number, code))
            elif failed_to_start and rank.ps is None:
                self._write(ev.Notice(f"Starting failed ({failed_to_start!r}); run `distdebug doctor`."))
                self._write(ev.Exited(number, 1))
            else:
                continue
            self._exits.add(number)

    def _exit_of(self, number: int, code: int) -> ev.Exited:
        exited = ev.Exited(number, code)
        if code < 0:
            exited.signal = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            with suppress(OSError):
                fault = self._journal.reader.folder.fault(number).read_text(errors="replace")
                exited.stack = self._stacks().files.parse_fault(fault)
        if code == -signal.SIGKILL and number in self._memory:
            before, after = self._oom_kills, machine.oom_kills()
            kills = None if before is None or after is None else after - before
            exited.memory = ev.Memory(*self._memory[number], self._available, kills)
        return exited

    def _look_at_stalls(self) -> None:
        looked = 0.0
        while not self._stopping.wait(2 * _BUSY_TICK):
            with self._journal.changed:
                if self._journal.verdict.status != "running":
                    continue
                run, found = self._recording.run.run, self._stalls()
            now, limit = time.time(), self._hang_timeout
            expired = limit is not None and any(now - stall.silent_since >= limit for stall in found)
            awaited = {rank for stall in found if expired or now - stall.since >= _LOOK_AFTER for rank in stall.awaited}
            if awaited and (expired or now - looked >= _LOOK_AFTER):
                looked = now
                self._look_at(awaited, run, thorough=expired)
            if expired and limit is not None:
                with self._journal.changed:
                    self._journal.refresh()  # the rank may have moved while it was looked at
                    if any(now - stall.silent_since >= limit for stall in self._stalls()):
                        self._write(ev.TimedOut(limit), run)

    def _stalls(self) -> list[Stall]:
        """Waiting for a paused rank is never a hang."""
        ranks = self._recording.ranks
        return [s for s in stalls(self._recording) if not any(ranks[number].run.paused for number in s.awaited)]

    def _look_at(self, ranks: set[int], run: int, *, thorough: bool) -> None:
        taker = self._stacks()
        for rank, state in self._states(ranks).items():
            workers = tuple(thread.stack for thread in taker.worker_stacks(rank)) if thorough else ()
            seen = ev.StackSample(rank, taker.main_stack(rank), state, workers)
            last = self._recording.ranks[rank].run.sample
            if thorough or last is None or (last.stack, last.state) != (seen.stack, seen.state):
                self._write(seen, run)

    def _states(self, ranks: set[int]) -> dict[int, Literal["busy", "idle", "stopped"]]:
        processes = {rank: ps for rank in ranks if (ps := self._crew.ranks[rank].ps)}
        states: dict[int, Literal["busy", "idle", "stopped"]] = {}
        with suppress(psutil.Error):
            for process in processes.values():
                process.cpu_percent()
            time.sleep(0.15)
            for rank, process in processes.items():
                stopped = self._crew.ranks[rank].is_suspended
                states[rank] = "stopped" if stopped else "busy" if process.cpu_percent() > 15 else "idle"
        return states
