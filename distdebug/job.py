"""The objects that users hold. They check arguments and call a session, which owns the processes and the state."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload
from weakref import WeakValueDictionary

from distdebug.diagnose.findings import Finding
from distdebug.errors import UsageError
from distdebug.export import runs
from distdebug.export.loaded import NoRanksError, save_note
from distdebug.export.writing import Exported, write
from distdebug.launcher import inspecting, targets
from distdebug.launcher.repro import trial
from distdebug.launcher.session import LiveSession
from distdebug.options import MOST_RANKS, checked, is_line, one_rank, positive, seconds, some_ranks
from distdebug.recording.events import Goal, Noted, Order
from distdebug.recording.folder import COMMAND
from distdebug.text.words import count, printable
from distdebug.views.collectives import Collectives
from distdebug.views.comparison import Comparison
from distdebug.views.display import with_widget
from distdebug.views.fsdp import Fsdp, check_goal
from distdebug.views.logs import Logs
from distdebug.views.mesh import Mesh
from distdebug.views.placement import Placement
from distdebug.views.profile import Profile
from distdebug.views.report import Report
from distdebug.views.reproduction import Reproduction, reproduction
from distdebug.views.session import Session
from distdebug.views.shards import Shards
from distdebug.views.stacks import Stacks
from distdebug.views.stepping import at_breakpoint
from distdebug.views.timeline import Timeline
from distdebug.views.values import Values

Ranks = int | Iterable[int] | None
_EVENTS: tuple[Goal, ...] = ("collective", "optimizer", "divergence")


class RecordedJob:
    """A job as its recording shows it. `distdebug.load` and `distdebug.attach` make one."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def path(self) -> Path:
        """The recording's folder."""
        return self._session.folder.path

    @property
    def nproc(self) -> int:
        """The number of ranks."""
        return self._session.nproc

    def report(self, *, run: int | str | None = None) -> Report:
        """Report how the latest run stands now, or how an earlier `run` ended: its number, or a label as "In[5]"."""
        if run is None:
            return self._session.report()
        verdict = runs.choose(runs.all_in(self._session.folder), run).verdict
        gpus, context = self._session.recording.manifest.simulated_gpus, self._session.context()
        return self._session.labelled(Report(verdict.status, verdict.findings, {}, verdict.notes, gpus, "", context))

    @overload
    def logs(self) -> Logs: ...
    @overload
    def logs(self, rank: int | Literal["command"]) -> str: ...
    def logs(self, rank: int | Literal["command"] | None = None) -> Logs | str:
        """Return all that a rank and its children have written, or with no rank, the panel that shows every log.

        "command" gives what the processes of a watched command that are not ranks have written.
        """
        logs = self._session.logs()
        if rank is None:
            return with_widget(Logs(logs), self._show)
        if self._session.recording.awaits_ranks and rank in range(1, MOST_RANKS):
            return ""
        is_command = rank == "command" and logs[-1].rank == COMMAND
        return logs[-1 if is_command else one_rank(rank, self.nproc)].read().decode(errors="replace")

    def collectives(self) -> Collectives:
        """List every collective, send and recv, with the ranks side by side."""
        return self._session.view(Collectives)

    def stacks(self, *, native: bool = False) -> Stacks:
        """Show where each rank is, with its threads and DataLoader workers. `native` adds C++ frames.

        Once the ranks have ended, the stacks are those where each failed, waited or was last seen.
        """
        return self._session.stacks(native=native)

    def timeline(self) -> Timeline:
        """Show what each rank was doing and when, with its CPU, memory and GPU."""
        return with_widget(self._session.labelled(Timeline(self._session.window())), self._show)

    def fsdp(self) -> Fsdp:
        """Show the state of every FSDP unit on every rank, and the history of their transitions."""
        return with_widget(self._session.fsdp(), self._show)

    def placement(self) -> Placement:
        """Map the device and dtype of every model's tensors on each rank, and mark those on the wrong device."""
        return self._session.placement()

    def mesh(self, name: str = "") -> Mesh:
        """Show the ranks by mesh dimension, who holds which slice, and the collectives that each module causes.

        With a `name`, list the slices of the parameters and DTensors whose names contain it.
        """
        if not isinstance(name, str):
            raise UsageError(f"mesh takes part of a tensor's name, such as 'layers.0', not {type(name).__name__!r}.")
        view = self._session.view(lambda recording: Mesh(recording, name))
        return view if name else with_widget(view, self._show)

    def note(
        self, text: str, *, rank: int | None = None, finding: Finding | int | None = None, at: float | None = None
    ) -> None:
        """Annotate the recording: as a whole, or on a rank, a finding (or its index), or a second of the timeline."""
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"A note is some text, not {text!r}.")
        rank = None if rank is None else one_rank(rank, self.nproc)
        if at is not None and not (isinstance(at, (int, float)) and 0 <= at < math.inf):
            raise UsageError(f"at must be a number of seconds on the timeline, not {at!r}.")
        if finding is not None and not isinstance(finding, Finding):
            findings = self.report().findings
            if not isinstance(finding, int) or not 0 <= finding < len(findings):
                raise UsageError(f"There is no finding {finding!r}: the report has {count(len(findings), 'finding')}.")
            finding = findings[finding]
        note = Noted(printable(text), rank, finding.summary if finding else "", at and float(at))
        self._session.annotate(note)
        save_note(self._session, note)

    def export(
        self, path: str | os.PathLike[str], *, run: int | str | None = None, check: bool | None = None
    ) -> Exported:
        """Write one file without secrets: .ipynb (a repro), .html, .zip (the recording) or .json (a Perfetto trace).

        It shows the latest run that went wrong, or `run`. A repro is run once, to `check` that its finding comes back.
        By default that is done if it is quick and safe, and never for a loaded recording.
        """
        if not isinstance(path, (str, os.PathLike)):
            raise UsageError(f"export takes a file's path, not {type(path).__name__!r}.")
        return write(Path(path).expanduser(), self._session, run, check, trial.run)

    def reproduces(self, original: "RecordedJob") -> Reproduction:
        """Tell whether this job's leading finding has the rule and the ranks of the original's."""
        if not isinstance(original, RecordedJob):
            raise UsageError(f"reproduces takes a job or a loaded recording, not {type(original).__name__!r}.")
        return reproduction(self._session, original._session)

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(Job, name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            raise NoRanksError(name)

    def __repr__(self) -> str:
        return str(self._session)

    def _ipython_display_(self) -> None:
        self._show(None)

    def _show(self, tab: str | None, *, pinned: bool = False) -> None:
        from distdebug.widgets.dashboard import Dashboard  # here, because `launch` must not wait for ipywidgets

        Dashboard(self._session, self._buttons(), tab, pinned=pinned).show()

    def _buttons(self) -> dict[str, Callable[..., object]]:
        return {}


class Job(RecordedJob):
    """Ranks on this machine. `distdebug.launch`, `distdebug.watch` and `distdebug.start` make one.

    `step`, `until`, `next` and `resume` wait until the job is paused, send the ranks on, and wait again.
    """

    _session: LiveSession

    def wait(self, timeout: float | None = None) -> Report:
        """Block until the ranks finish, fail or hang. If `timeout` runs out first, the status is "running"."""
        return self._session.wait(seconds("timeout", timeout, zero=True))

    def run(
        self,
        code_or_function: str | Callable[[], Any],
        ranks: Ranks = None,
        *,
        timeout: float | None = None,
        pause_on: str | int | Sequence[str | int] | None = None,
    ) -> Report:
        """Run code, or call a function, among the ranks' variables, and wait for it."""
        limit, code = seconds("timeout", timeout, zero=True), code_or_function
        target = targets.target_of(code, (), None)[0] if callable(code) else self._session.cell(code)
        self._session.submit(target, some_ranks(ranks, self.nproc), checked("pause_on", pause_on))
        return self._session.wait(limit)

    def eval(self, expression: str, ranks: Ranks = None, *, timeout: float = 5) -> Values:
        """Evaluate on each rank, in the user's frame where it is running, waiting or has failed."""
        return inspecting.values(self._session, expression, some_ranks(ranks, self.nproc), seconds("timeout", timeout))

    def compare(self, expression: str, ranks: Ranks = None, *, timeout: float = 30) -> Comparison:
        """Show what differs between the ranks in a tensor, module, optimizer or state dict, and by how much."""
        return inspecting.compare(self._session, expression, some_ranks(ranks, self.nproc), seconds("timeout", timeout))

    def up(self, count: int = 1) -> Stacks:
        """Have `eval` use a calling frame. Returns the stacks from that frame outwards."""
        return self._session.move_frame(positive("count", count))

    def down(self, count: int = 1) -> Stacks:
        """Undo `up`."""
        return self._session.move_frame(-positive("count", count))

    def shards(self, name: str = "", ranks: Ranks = None) -> Shards:
        """List each rank's shard of the FSDP parameters whose path contains `name`. No collective is issued."""
        return inspecting.shards(self._session, str(name), some_ranks(ranks, self.nproc))

    def profile(self, seconds: float = 3, ranks: Ranks = None) -> Profile:
        """Sample the ranks with py-spy for some whole seconds, and give a flame graph for each."""
        return inspecting.profile(self._session, seconds, some_ranks(ranks, self.nproc))

    def push(self, /, **values: Any) -> None:
        """Define names on every rank: values, functions and classes."""
        self._session.push(values)

    def step(self, count: int = 1, *, ranks: Ranks = None, timeout: float | None = None) -> Report:
        """Go on to the next pause point, such as the next FSDP transition, or `count` of them further."""
        return self._go(Order(count=positive("count", count)), ranks, timeout)

    def until(
        self,
        event: str | int | None = None,
        *,
        unit: str | None = None,
        state: str | None = None,
        ranks: Ranks = None,
        timeout: float | None = None,
    ) -> Report:
        """Run to the next "collective", "optimizer" step or FSDP "divergence"; to a line; or to a unit or a state."""
        if (event is None) == (unit is None and state is None) or not (event in (None, *_EVENTS) or is_line(event)):
            events = ", ".join(map(repr, _EVENTS))
            raise UsageError(f"until takes one of {events}, a line such as 'train.py:42', or else unit= and state=.")
        if event in _EVENTS:
            return self._go(Order(event), ranks, timeout)
        self.wait(timeout)
        if event is not None:
            (place,) = self._session.resolved([str(event)])
            return self._go(Order("place", place=place), ranks, timeout)
        with self._session.read() as recording:
            check_goal(recording, unit, state)
        return self._go(Order("fsdp", unit=unit, state=state), ranks, timeout)

    def next(self, *, into: bool = False, ranks: Ranks = None, timeout: float | None = None) -> Report:
        """Run to the next line of your own code. With `into`, that may be inside a function that this line calls."""
        return self._go(Order("call" if into else "line"), ranks, timeout)

    def resume(self, *, timeout: float | None = None) -> Report:
        """Run to the end, or to the next breakpoint."""
        return self._go(Order("end"), None, timeout)

    def break_at(self, *lines: str | int) -> None:
        """Stop at these lines from now on, and at no others: "train.py:42", or "In[3]:5" for a notebook's cell."""
        if bad := [line for line in lines if not is_line(line)]:
            raise UsageError(f"break_at takes lines such as 'train.py:42', not {bad[0]!r}.")
        self._session.break_at(map(str, lines))

    def interrupt(self) -> Report:
        """Stop the running code, free blocked collectives and rebuild the groups. Cell variables survive."""
        return self._session.interrupt()

    def restart(self) -> None:
        """Replace the ranks with fresh processes. A launched target runs again, with its latest code."""
        self._session.restart()

    def close(self) -> None:
        """End the ranks. The recording stays."""
        self._session.close()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _go(self, order: Order, ranks: Ranks, timeout: float | None) -> Report:
        return self._session.go(order, some_ranks(ranks, self.nproc), seconds("timeout", timeout, zero=True))

    def _step_button(self, count: int = 1, ranks: Ranks = None, timeout: float | None = None) -> Report:
        """Go one line at a breakpoint, where the next pause may be the end of the job."""
        goal: Goal = "line" if at_breakpoint(self._session.recording) else "pause"
        return self._go(Order(goal, positive("count", count)), ranks, timeout)

    def _until_button(self, timeout: float | None = None, **goal: Any) -> Report:
        """With "any unit" and "any state" in the menus, the goal is the next transition."""
        return self.until(**goal, timeout=timeout) if any(goal.values()) else self._go(Order("fsdp"), None, timeout)

    def _buttons(self) -> dict[str, Callable[..., object]]:
        job = Job(self._session)  # not `self`, because a dashboard must not count as the user's hold on the job
        steps: dict[str, Any] = {
            "Step": job._step_button,
            "Until": job._until_button,
            "Next line": job.next,
            "Step into": partial(job.next, into=True),
            "Resume": job.resume,
        }
        # A button must not wait for the ranks, because the kernel is blocked while it handles a click.
        at_once = {label: partial(method, timeout=0) for label, method in steps.items()}
        return {**at_once, "Interrupt": job.interrupt, "Restart": job.restart, "Close": job.close}


_jobs: WeakValueDictionary[LiveSession, Job] = WeakValueDictionary()


def job_of(session: LiveSession) -> Job:
    """Return the session's Job, which is the same object for as long as the user holds it."""
    return _jobs.setdefault(session, Job(session))


def held_job(session: LiveSession) -> Job | None:
    return _jobs.get(session)


def show_card(session: LiveSession) -> None:
    """Display the dashboard of the latest run, which stays with that run when the ranks go on to another."""
    Job(session)._show(None, pinned=True)


def session_of(job: Job) -> LiveSession:
    return job._session
