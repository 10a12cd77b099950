"""The functions that make jobs."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distdebug.errors import UsageError
from distdebug.launcher import options as check
from distdebug.launcher.job import Job, open_jobs
from distdebug.rank.protocol import Target
from distdebug.recording import folder
from distdebug.text.words import printable

AnyPath = str | os.PathLike[str]


def launch(
    target: Callable[..., Any] | AnyPath,
    nproc: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    env: Mapping[str, Any] | None = None,
    backend: str | None = None,
    simulate_gpus: int | None = None,
    simulate_gpu_memory: int | str | None = None,
    pause_on: str | Sequence[str] | None = None,
    hang_timeout: float | None = None,
    start_method: str | None = None,
    silent_checks: str | None = None,
    out: AnyPath | None = None,
) -> Job:
    """Run a function or a torchrun script on `nproc` local ranks. Returns at once.

    A function is called as `target(*args, **kwargs)` with the process group ready; a script makes its own.
    The ranks exit when all finish well. After a failure or a hang they stay for inspection until `close`.

    Args:
        env: extra environment variables for the ranks.
        backend: of the group made for a function. By default NCCL if each rank has a GPU, else gloo.
        simulate_gpus: run CUDA and NCCL code on this many simulated GPUs, with real values on the CPU.
        simulate_gpu_memory: the capacity of each, such as "16MiB". By default there is no limit.
        pause_on: "fsdp", "placement" or "collective". `job.step()` goes from one such pause to the next.
        hang_timeout: seconds that ranks may wait for a silent peer before the job counts as hung.
        start_method: "forkserver" (the default, fast) or "spawn" (a new interpreter for each rank).
        silent_checks: how often to look for jobs that finish but are wrong: "sampled", "off" or "every-step".
        out: an empty folder for the recording. By default, a new one in `distdebug-runs/`.
    """
    options = check.options(
        nproc,
        env=env,
        backend=backend,
        hang_timeout=hang_timeout,
        start_method=start_method,
        simulate_gpus=simulate_gpus,
        simulate_gpu_memory=simulate_gpu_memory,
        pause_on=pause_on,
        silent_checks=silent_checks,
    )
    return make_job(options, *check.target_of(target, args, kwargs), out)


def start(
    nproc: int = 2,
    *,
    env: Mapping[str, Any] | None = None,
    backend: str | None = None,
    simulate_gpus: int | None = None,
    simulate_gpu_memory: int | str | None = None,
    pause_on: str | Sequence[str] | None = None,
    hang_timeout: float | None = None,
    start_method: str | None = None,
    silent_checks: str | None = None,
    out: AnyPath | None = None,
) -> Job:
    """Start idle ranks that keep their variables from cell to cell. The options are those of `launch`."""
    options = check.options(
        nproc,
        env=env,
        backend=backend,
        hang_timeout=hang_timeout,
        start_method=start_method,
        simulate_gpus=simulate_gpus,
        simulate_gpu_memory=simulate_gpu_memory,
        pause_on=pause_on,
        silent_checks=silent_checks,
    )
    return make_job(options, None, "cells", out)


def current() -> Job:
    """The open job that was started last, which is the one that `%%ranks` uses."""
    if not open_jobs:
        raise UsageError("No job is open: start ranks with `%distdebug start -n 2` or distdebug.start(2).")
    return open_jobs[-1]


def make_job(options: check.Options, target: Target | None, name: str, out: AnyPath | None) -> Job:
    if out is not None and not isinstance(out, (str, os.PathLike)):
        raise UsageError(f"out must be a folder's path, not {out!r}.")
    made = folder.create(out, options.nproc, printable(name), options.simulated_gpus)
    return Job(made, options, target)
