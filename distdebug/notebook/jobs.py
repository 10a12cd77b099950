"""Keeps track of a notebook's open jobs, so that no ranks are left running that the user has lost sight of."""

import gc
import sys
from typing import Any

from distdebug.errors import UsageError
from distdebug.job import Job, held_job, session_of
from distdebug.launcher.session import LiveSession, open_jobs
from distdebug.text.words import columns
from distdebug.views.report import title


class NotebookJobs:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last_names: dict[int, str] = {}
        """The variable that each job had after an earlier cell, by the job's number."""
        self._listed: set[int] = set()
        self.started: LiveSession | None = None
        """The job of the latest `%distdebug start`, which needs no variable."""
        self.chosen: LiveSession | None = None
        """The job that the user expects `%%ranks` cells to run on."""
        shell.events.register("post_run_cell", self._after_cell)

    def variables(self) -> dict[LiveSession, str]:
        """Name the jobs that have a variable. IPython's `_` and `_5` do not count."""
        names = [(name, it) for name, it in list(self._shell.user_ns.items()) if type(it) is Job]
        hidden = self._shell.user_ns_hidden
        return {session_of(job): name for name, job in reversed(names) if hidden.get(name) is not job}

    def handle(self, session: LiveSession) -> str:
        """Return what to type after `%distdebug use`."""
        return self.variables().get(session, str(session.number))

    def describe(self, session: LiveSession) -> str:
        name = self.variables().get(session)
        return f"{f'`{name}`' if name else f'job {session.number}'} ({title(session.recording)})"

    def find(self, handle: str) -> LiveSession:
        """Return the open job that a variable holds, or that has a number."""
        value = self._shell.user_ns.get(handle)
        if type(value) is Job and session_of(value) not in open_jobs:
            raise UsageError(f"The ranks of `{handle}` have ended: {handle}.restart() gives fresh ones.")
        for session in open_jobs:
            if str(session.number) == handle or (type(value) is Job and session_of(value) is session):
                return session
        known = ", ".join(map(self.handle, open_jobs)) or "none"
        raise UsageError(f"`{handle}` is not the variable or the number of an open job. The open ones are: {known}.")

    def table(self) -> str:
        names, rows = self.variables(), []
        for session in sorted(open_jobs, key=lambda session: session.number):
            mark, status = "*" * (session is open_jobs[-1]), session.report(with_results=False).status
            state = "idle" if status in ("ok", "interrupted") else status
            rows.append([mark, str(session.number), names.get(session, ""), title(session.recording), state])
        legend = "\n* is the current job. `%distdebug use JOB` and `%distdebug stop JOB` take a number or a variable."
        return columns(rows, indent="") + legend if rows else "No job is open."

    def _after_cell(self, _result: object) -> None:
        names = self.variables()
        self._last_names.update({session.number: name for session, name in names.items()})
        for session in open_jobs[:-1]:  # `distdebug.current()` reaches the last
            if session not in names and session.number not in self._listed:
                self._close_or_list(session)

    def _close_or_list(self, session: LiveSession) -> None:
        name = self._last_names.get(session.number)
        is_rerun = name and session.recording.manifest.target == open_jobs[-1].recording.manifest.target
        if session is self.started or (session is self.chosen and not is_rerun):
            return
        self._listed.add(session.number)
        is_held, job = self._is_held(session), self.describe(session)
        if name and not is_held and session.report(with_results=False).status != "running":
            session.close()
            print(f"Closed {job}, which `{name}` no longer holds. Its recording is in {session.location}")
        elif name or not is_held:
            load = "" if "RankMagics" in self._shell.magics_manager.registry else "`%load_ext distdebug` and "
            stop = f"{load}`%distdebug stop {session.number}`"
            print(f"The ranks of {job} are still alive, and no variable names it. To end them: {stop}.")

    def _is_held(self, session: LiveSession) -> bool:
        """Whether the user has the job in a list, say. IPython's memory of a cell's value does not count."""
        if (job := held_job(session)) is None:
            return False
        shell = self._shell
        hook = shell.displayhook
        caches = (shell.user_ns, shell.user_ns_hidden, shell.history_manager.output_hist, hook, vars(hook))
        return any(all(holder is not cache for cache in caches) for holder in gc.get_referrers(job))


_jobs: NotebookJobs | None = None


def notebook_jobs() -> NotebookJobs | None:
    """Return the tracker of this process's IPython shell, if it has one. The first call starts it."""
    global _jobs
    if _jobs is None and (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        _jobs = NotebookJobs(shell)
    return _jobs
