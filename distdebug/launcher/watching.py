"""The owner of a job whose ranks a command of the user's starts: it admits them, and decides when they may exit."""

import os
import shlex
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from distdebug.diagnose import rendezvous, waits
from distdebug.errors import UsageError
from distdebug.launcher.attempt import Attempt
from distdebug.launcher.command import Command, words_of
from distdebug.launcher.output import Collector
from distdebug.launcher.session import LiveSession
from distdebug.options import MOST_RANKS, Options
from distdebug.rank import channel
from distdebug.rank import protocol as p
from distdebug.rank.claims import Claim, rank_marker
from distdebug.recording import events as ev
from distdebug.recording import exit_status
from distdebug.recording.folder import COMMAND
from distdebug.recording.logs import Log, without_escapes
from distdebug.text.words import printable, shorten
from distdebug.views.placement import Placement
from distdebug.views.report import Report
from distdebug.views.session import Session
from distdebug.views.stacks import Stacks

_KEEP_FINISHED = 2.0
"""Seconds for which a finished rank is kept while others run, if its parent may be waiting for it alone."""
_WAIT_FOR_TURN = 10.0
"""Seconds that a process of the next attempt waits for the ranks of this one to end."""
_LINES_OF_OUTPUT = 40
_LONGEST_NAME = 100


class WatchSession(LiveSession):
    """Runs a command. Each new set of ranks that it starts is an attempt, and a fresh run of the recording."""

    workers: Attempt

    def __init__(self, options: Options, command: Any) -> None:
        self._words = words_of(command, options)
        super().__init__(options, name=shorten(shlex.join(self._words), _LONGEST_NAME))

    def _start_ranks(self) -> None:
        with self.changed:
            self._notes: list[str] = []
            """The notes that concern the whole command, and so are repeated in each attempt."""
            self._attempts = 0
            self._command = Command(self._words, self.options, self.folder, self._serve, self._wake)
            self._begin_attempt(None)

    def _begin_attempt(self, first: Claim | None) -> None:
        self._is_following = False
        self.workers = Attempt(self._command, first, self._infer_exit)
        ranks, recipe = range(len(self.workers.ranks)), ev.Recipe("command", args=tuple(map(printable, self._words)))
        self._recovered, self.frame_depth, self._copied = False, 0, {}
        with self.guard("recording"):
            self.folder.make_room_for(len(ranks))
        restarts = bool(first and first.restarts)
        self.append(ev.RunStarted(self.recording.run.run + 1, (*ranks,), fresh=True, recipe=recipe, restarts=restarts))
        for text in self._notes:
            self.append(ev.Notice(text))
        self._expect_breakpoint(self.options.pause_on if first else frozenset())
        self._start_monitor()

    def _wake(self) -> None:
        with self.changed:
            self.workers.activity.set()

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            self.append(ev.Notice(text))

    # What the command's processes ask

    def _serve(self, connection: Connection, process: psutil.Process) -> None:
        message = connection.recv()
        with self.read():
            if not self._closed and isinstance(message, p.ChildExited):
                self._hold_parent(message)
            elif not self._closed and (rank := self._rank_for(process, message)) is not None:
                return self._admit(connection, process, message, rank)
        return connection.send(None)

    def _hold_parent(self, child: p.ChildExited) -> None:
        """A launcher that learns of a rank's death kills the other ranks, so it learns of it once the job is closed."""
        command, attempt, rank = self._command, self.workers, self.workers.rank_of(child.pid)
        command.exit_codes[child.pid] = child.code
        attempt.activity.set()
        if child.code and rank is not None and not (attempt.ranks[rank].released or self.recording.run.restarts):
            self._wait_for_close(command)

    def _wait_for_close(self, command: Command) -> None:
        while not command.is_gone:
            self.changed.wait(0.5)

    def _rank_for(self, process: psutil.Process, claim: Claim) -> int | None:
        """Choose the rank of a process, in this attempt or in a new one. None if the process gets none."""
        command, deadline = self._command, time.monotonic() + _WAIT_FOR_TURN
        while not self._closed and command is self._command:
            attempt, own = self.workers, self.workers.rank_of(process.pid)
            if claim.world_size > MOST_RANKS:
                break
            if self._is_misnumbered(claim) or (own is None and self._is_next_attempt(claim)):
                if self.verdict.status != "running":  # a new attempt would take the place of this one's findings
                    self._wait_for_close(command)
                    return None
                self._next_attempt(claim)
            elif own is not None:
                return own
            elif (free := self._free_rank(claim)) is not None:
                return free
            elif time.monotonic() < deadline and any(worker.released or worker.has_gone for worker in attempt.ranks):
                self.changed.wait(0.1)
            else:
                break
        if (claim.initializing or claim.world_size > MOST_RANKS) and not self._closed:
            why = (
                f"a job has at most {MOST_RANKS}" if claim.world_size > MOST_RANKS else "the job had its ranks already"
            )
            self._note(f"A process in a world of {claim.world_size} was not watched, because {why}.")
        return None

    def _is_misnumbered(self, claim: Claim) -> bool:
        """Whether a claim shows that the ranks so far are only a part of the world, or are its launchers."""
        settled = any(rank.run.events(ev.RendezvousBegan) or rank.run.outcome for rank in self.recording.ranks)
        settled |= any(worker.claim and worker.claim.initializing for worker in self.workers.ranks)
        return claim.certain and claim.world_size > self.nproc and not settled

    def _is_next_attempt(self, claim: Claim) -> bool:
        first, joined = self.workers.first, self.workers.joined
        if first is None:
            return True
        is_latecomer = claim.batch == first.batch and self._free_rank(claim) == claim.rank
        return not is_latecomer and all(self.recording.has_ended(self.recording.ranks[rank]) for rank in joined)

    def _free_rank(self, claim: Claim) -> int | None:
        first, free = self.workers.first, [rank for rank in range(self.nproc) if rank not in self.workers.joined]
        if claim.initializing:  # if its number is taken, that is the program's fault, which the diagnosis explains
            return claim.rank if claim.rank in free else next(iter(free), None)
        is_sibling = first and claim.world_size == first.world_size and first.batch in ("", claim.batch)
        return claim.rank if is_sibling and claim.rank in free else None

    def _next_attempt(self, claim: Claim) -> None:
        if any(rank.run.outcome or rank.exited for rank in self.recording.ranks):
            self._attempts += 1
            remarks = [it.summary for it in self.verdict.findings if it.severity != "info"]
            remarks += [text for _, text in self.recording.notices if text not in self._notes]
            self._notes += [f"In attempt {self._attempts}, before the ranks were started again: {it}" for it in remarks]
        self._monitor.stop()
        self.workers.dismiss()
        self._begin_attempt(claim)

    def _admit(self, connection: Connection, process: psutil.Process, claim: Claim, rank: int) -> None:
        worker, run, home = self.workers.seat(rank, process, claim), self.recording.run.run, self._command.meeting_place
        Path(rank_marker(home, process.pid)).touch()
        pipes, output = [each.identity for each in self._command.outputs], Collector(self.folder, rank)
        self._command.outputs.append(output)
        options = replace(self.options, nproc=self.nproc)
        setup = p.Setup(rank, options, self.folder, {}, 0, self._epoch, (output.reader, output.writer))
        files = (os.path.join(home, f"{name}-{run}") for name in ("signatures", "store"))
        with worker.their_control as control, output.writer:
            channel.send(connection, p.Admission(setup, control, run, self.workers.root, os.getpid(), pipes, *files))

    def _infer_exit(self, rank: int) -> int:
        return exit_status.likely_code(self.recording.ranks[rank], self.folder)

    # What the monitor does after each refresh

    def _on_tick(self) -> None:
        with self.changed:  # the monitor has just refreshed the recording
            if not self._closed and self.recording.run.is_command and not self.recording.interrupted:
                self._release_ranks()
                self._record_commands_exit()
                self._time_rendezvous()
        super()._on_tick()

    def _release_ranks(self) -> None:
        """Ranks are kept so that their peers wait for them, and neither lose a connection nor get killed."""
        recording, ranks = self.recording, self.recording.ranks
        faulty = any(finding.severity == "error" for finding in self.verdict.findings)
        if self.verdict.status != "running" or (faulty and not recording.is_restarting):
            return
        all_at_once = recording.is_restarting or all(rank.finished for rank in ranks)
        needed = any(rank.run.wait or rank.run.rendezvous for rank in ranks)
        for number, worker in self.workers.joined.items():
            if outcome := ranks[number].run.outcome:
                in_the_way = worker.claim and not worker.claim.joined_together and ranks[number].finished
                if all_at_once or (in_the_way and not needed and time.time() - outcome.t > _KEEP_FINISHED):
                    worker.release()

    def _record_commands_exit(self) -> None:
        command, ranks, joined = self._command, self.recording.ranks, self.workers.joined
        if self.recording.command_exit or (code := command.exit_code) is None:
            return
        # A rank's death explains the command's, so it has to be known first.
        if any(worker.has_gone and not ranks[number].exited for number, worker in joined.items()):
            return
        # A shell script may exit and leave ranks behind that have yet to join.
        if code or command.is_gone or len(joined) == len(ranks):
            command.outputs[0].catch_up()
            lines = Log(self.folder, COMMAND).tail(_LINES_OF_OUTPUT) if code else []
            output = printable("\n".join(without_escapes(line.text) for line in lines))
            stack = self.stack_taker().files.parse_traceback(output.rpartition("Traceback (most recent")[2])
            self.append(ev.CommandExited(code, output, stack, command.problems()))

    def _time_rendezvous(self) -> None:
        """A wait for the store is no op, so the monitor's own timeout does not cover it."""
        recording, limit = self.recording, self.options.hang_timeout
        meeting = rendezvous.waiting(recording)
        if not meeting:
            return
        for problem in self._command.problems() if len(self.workers.joined) < self.nproc else ():
            self._note(problem)
        since = max(rank.run.last_progress for rank in recording.ranks)
        paused = any(rank.run.paused for rank in recording.ranks)
        if limit and time.time() - since >= limit and not (paused or recording.timed_out or waits.stalls(recording)):
            for rank in self.workers.processes().keys() - meeting.keys():
                self.append(ev.StackSample(rank, self.stack_taker().main_stack(rank), "unknown"))
            self.append(ev.TimedOut(limit))

    # Where a watched job differs from a launched one

    def require_ranks(self) -> None:
        if self._closed:
            raise UsageError("The job's ranks have ended: job.restart() runs the command again.")
        if self.workers.first is None:
            raise UsageError("The command has started no rank yet: job.wait() waits for it.")

    def stacks(self, *, native: bool = False) -> Stacks:
        return super().stacks(native=native) if self.workers.first else Session.stacks(self)

    def placement(self) -> Placement:
        return super().placement() if self.workers.first else Session.placement(self)

    def interrupt(self) -> Report:
        """Groups can be rebuilt only if all ranks are there. Otherwise the command is ended."""
        with self.read() as recording:
            is_whole = all(rank.started for rank in recording.ranks) and not any(
                worker.released for worker in self.workers.ranks
            )
        if not is_whole:
            self.close()
        return super().interrupt()

    def _results(self, reprs: dict[int, str]) -> dict[int, Any]:
        return dict.fromkeys(reprs) if self.recording.run.is_command else super()._results(reprs)
