"""The public functions that start a job, open a recording or look at a model."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distdebug import loading
from distdebug.diffing import report as diffing
from distdebug.errors import RankError, UsageError
from distdebug.export.compared import ComparisonReport
from distdebug.job import Job, RecordedJob, job_of
from distdebug.launcher import attaching, definitions, targets
from distdebug.launcher.session import LiveSession, current_session
from distdebug.launcher.watching import WatchSession
from distdebug.notebook.jobs import notebook_jobs
from distdebug.options import MOST_RANKS, AnyPath, Options, checked, positive, takes_command_options, takes_options
from distdebug.recording import events as ev
from distdebug.verification import report as verification
from distdebug.views.display import labelled
from distdebug.views.placement import Placement
from distdebug.views.report import Report
from distdebug.views.session import Session


@takes_options
def launch(
    target: Callable[..., Any] | AnyPath,
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Job:
    """Run a function or a torchrun script on `nproc` local ranks. Returns at once.

    A function is called as `target(*args, **kwargs)` with the process group ready; a script makes its own.
    The ranks exit when all finish well. After a failure or a hang they stay for inspection until `close`.
    """
    session = LiveSession(Options.of(nproc, **options), *targets.target_of(target, args, kwargs))
    if callable(target):
        session.pack_again = lambda: targets.target_of(*definitions.latest_call(target, args, kwargs))[0]
    return _handed_out(session)


@takes_options
def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    *,
    join: bool = False,
    daemon: bool = False,
    **options: Any,
) -> Job:
    """Call `fn(rank, *args)` on `nprocs` local ranks, as `torch.multiprocessing.spawn` does. `fn` may be a cell's.

    `fn` makes its own process group, if it needs one, and the CPU tensors in `args` move to shared memory.
    Returns at once, unless `join` is true: then it waits, and raises `RankError` if the ranks fail or hang.
    A script that ends while the ranks are running waits for them, unless `daemon` is true.
    """
    chosen = Options.of(positive("nprocs", nprocs, MOST_RANKS), **options)
    session = LiveSession(chosen, *targets.spawn_target(fn, args))
    session.pack_again = lambda: targets.spawn_target(*definitions.latest_call(fn, args, None)[:2])[0]
    job = _handed_out(session)
    session.joins_at_exit = not (join or daemon or "ipykernel" in sys.modules)
    if join and (report := session.wait(None)).status in ("failed", "hung"):
        raise RankError(str(report))
    return job


@takes_options
def start(nproc: int = 2, **options: Any) -> Job:
    """Start idle ranks that keep their variables from cell to cell."""
    return _handed_out(LiveSession(Options.of(nproc, **options)))


@takes_command_options
def watch(command: str | Sequence[Any], **options: Any) -> Job:
    """Run any command, such as torchrun, accelerate launch or a script that uses mp.spawn. Returns at once.

    `command` is a list of words, or a string that is split as a shell would split it. Each Python process under it
    that becomes a rank joins the job. After a failure or a hang the ranks stay for inspection until `close`.
    """
    return _handed_out(WatchSession(Options.of(1, **options), command))


@takes_options
def verify(
    target: Callable[..., Any] | AnyPath,
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    steps: int = 4,
    **options: Any,
) -> Report:
    """Check that a function or a torchrun script trains on `nproc` ranks what one process would with one big batch.

    The first `steps` optimizer steps run on the ranks, and then again in one process on the same samples. The report
    says where the gradients, learning rates or updates first differ, and why. It waits until it knows.
    """
    return verification.verify(Options.of(nproc, **options), *targets.target_of(target, args, kwargs), steps)


def _handed_out(session: LiveSession) -> Job:
    notebook_jobs()  # from now on, a notebook is told of ranks that it loses sight of
    return job_of(session)


def current() -> Job:
    """Return the job that `%%ranks` uses: the open one that was last started, or chosen with `%distdebug use`."""
    return job_of(current_session())


def load(path: AnyPath | Sequence[AnyPath] | bytes, *, hang_timeout: float | None = None) -> "RecordedJob":
    """Open a recording, finished or still being written. Nothing in it is run.

    `path` may be a folder, several nodes' folders, an exported .zip or its bytes, a repro notebook, or Flight Recorder
    dumps. For a job under `record`, a wait of `hang_timeout` seconds for a silent rank counts as a hang.
    """
    paths: list[Any] = list(path) if isinstance(path, (list, tuple)) else [path]
    if not isinstance(path, bytes) and not (paths and all(isinstance(each, (str, os.PathLike)) for each in paths)):
        raise UsageError(f"load takes the path of a recording, not {path!r}.")
    timeout = checked("hang_timeout", hang_timeout)
    folder = loading.open_any(path if isinstance(path, bytes) else [Path(each).expanduser() for each in paths])
    return RecordedJob(Session(folder, timeout))


def diff(first: RecordedJob | AnyPath, second: RecordedJob | AnyPath) -> ComparisonReport:
    """Compare two runs, such as one and its resumption, and explain the first step in which they part.

    Each is a job, a loaded recording, or anything that `load` opens.
    """
    jobs = [each if isinstance(each, RecordedJob) else load(each) for each in (first, second)]
    if jobs[0].path.resolve() == jobs[1].path.resolve():
        raise UsageError(f"diff takes two recordings, and both of these are {jobs[0].path}.")
    return diffing.diff(*(job._session for job in jobs))


def attach(pid: int) -> RecordedJob:
    """Take the stacks of a running job's ranks on this machine, from the id of its launcher or of one rank."""
    return RecordedJob(Session(attaching.snapshot(pid)))


def check_placement(model: Any, batch: Any = None, optimizer: Any = None) -> Placement:
    """Map where a model's tensors, a batch and an optimizer's state are, and mark those on the wrong device."""
    import torch  # here, because `launch` must not wait for it

    from distdebug.probes import inventory, suite, wrappers
    from distdebug.probes.devices.placement import judge

    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"check_placement takes an nn.Module first, not {type(model).__name__!r}.")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"check_placement takes an optimizer third, not {type(optimizer).__name__!r}.")
    suite.discover()  # each library's file registers its wrappers
    tensors = inventory.leaves(batch, "batch", (torch.Tensor,))
    inputs = [inventory.Item(path, "input", tensor).entry() for path, tensor in tensors]
    name = type(wrappers.unwrapped(model)).__name__
    layout = judge(inventory.layout(name, model, inputs, [] if optimizer is None else [optimizer]), model)
    placement = Placement({0: ev.Placed((layout,))}, {}, ranked=False)
    return labelled(placement, simulated=isinstance(vars(torch.Tensor).get("device"), property))
