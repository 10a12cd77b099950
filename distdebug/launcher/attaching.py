"""Finds the ranks of a job that was never instrumented, and takes a snapshot of them without changing anything."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from numbers import Integral

import msgspec
import psutil

from distdebug import loading
from distdebug._version import __version__
from distdebug.errors import UsageError
from distdebug.launcher import machine
from distdebug.launcher.stacks import SpyError, dump
from distdebug.recording import events as ev
from distdebug.recording import nvml
from distdebug.recording.folder import FORMAT, MOST_RANKS, Folder, Manifest
from distdebug.recording.sources import SourceFiles, in_worker
from distdebug.recording.writer import EventWriter
from distdebug.text.words import printable

_RIGHTS = (
    "Reading another process needs ptrace rights. Run this as root (`sudo env PATH=$PATH distdebug attach PID`), or "
    "set kernel.yama.ptrace_scope to 0; in Docker or Kubernetes, add the capability SYS_PTRACE."
)


def snapshot(pid: int) -> Folder:
    """Write the ranks' stacks and resource use as a temporary recording. `pid` is their launcher or one of them."""
    if not isinstance(pid, Integral) or isinstance(pid, bool) or not 0 < pid < 2**31:
        raise UsageError(f"attach takes a process id, not {pid!r}.")
    try:
        ranks = _ranks(psutil.Process(int(pid)))
        usage = machine.usage_over(0.3, ranks)
        with ThreadPoolExecutor(4) as pool:
            samples = list(pool.map(lambda rank: _sample(rank, ranks[rank], usage[rank][0]), usage))
        first = ranks[min(ranks)]
        env = ranks[max(ranks)].environ()
        world = next(filter(None, map(env.get, ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))), "")
        guessed = _is_spawned(first) and _rank_of(first) == _rank_of(ranks[max(ranks)])
        command = ((first.parent() if guessed else None) or first).cmdline()
        script = next((word for word in command[1:] if word.endswith(".py")), f"process {pid}")
    except psutil.NoSuchProcess as error:
        raise UsageError(f"There is no process {error.pid}.") from None
    except psutil.AccessDenied as error:
        raise UsageError(f"Process {error.pid} may not be read. {_RIGHTS}") from None
    except SpyError as error:
        advice = _RIGHTS if "ermi" in str(error) else "See `distdebug doctor`."
        raise UsageError(f"py-spy could not read the ranks ({error}). {advice}") from None
    nproc = max(max(ranks) + 1, int(world) if world.isdecimal() and int(world) <= MOST_RANKS else 0)
    folder = loading.temporary(f"one look at process {pid}")
    if guessed:
        folder.remarks = ("mp.spawn's processes are numbered here in the order that they began on this machine.",)
    manifest = Manifest(FORMAT, nproc, printable(script), time.time(), __version__, socket.gethostname())
    manifest.source = "attach"
    folder.manifest.write_bytes(msgspec.json.encode(manifest))
    for sample in samples:
        with closing(EventWriter(folder.events(sample.rank))) as writer:
            writer.write(ev.Started(ranks[sample.rank].pid, ""))
            writer.write(sample)
    with nvml.session() as gpus, closing(EventWriter(folder.journal)) as writer:
        writer.write(ev.Sampled(usage, nvml.read_all(gpus, ranks)))
    return folder


def _number(process: psutil.Process, *names: str) -> int | None:
    """Return the value of the first of these variables that a Python process was started with."""
    with suppress(psutil.NoSuchProcess):
        number = next(filter(None, map(process.environ().get, names)), "")
        if number.isdecimal() and int(number) < MOST_RANKS and "python" in os.path.basename(process.exe()).lower():
            return int(number)
    return None


def _rank_of(process: psutil.Process) -> int | None:
    return _number(process, "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def _is_spawned(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "--multiprocessing-fork" in process.cmdline()
    return False


def _is_rank(process: psutil.Process) -> bool:
    """Tell whether a process is surely a rank, whose children are then workers. srun gives launchers a number too."""
    return _number(process, "LOCAL_RANK") is not None or _is_spawned(process)


def _ranks_below(launcher: psutil.Process) -> dict[int, psutil.Process]:
    children = sorted(launcher.children(), key=lambda each: (each.create_time(), each.pid))
    # Lightning's rank 0 starts the others, and tells them only their place on the node.
    local = {n: it for it in children if (n := _number(it, "LOCAL_RANK")) and _number(it, "RANK") is None}
    if local and _number(launcher, "LOCAL_RANK") is None:
        first = (_number(local[min(local)], "NODE_RANK") or 0) * (max(local) + 1)
        return {first + n: process for n, process in {0: launcher, **local}.items()}
    # mp.spawn gives its ranks no variables, and starts them in order.
    if spawned := [each for each in children if _is_spawned(each)]:
        told = {_rank_of(each): each for each in spawned}
        ranks = {rank: each for rank, each in told.items() if rank is not None}
        return ranks if len(ranks) == len(spawned) > 1 else dict(enumerate(spawned))
    ranks = {}
    for child in children:
        rank, inner = _rank_of(child), {}
        with suppress(psutil.NoSuchProcess):
            inner = {} if _is_rank(child) and rank is not None else _ranks_below(child)
        # Of several tasks that srun started, each is a rank. A single one may be a launcher.
        alone = sum(_rank_of(each) is not None for each in children[:2]) < 2
        ranks = (inner if rank is None or (alone and len(inner) > 1) else {rank: child}) | ranks
    return ranks


def _ranks(process: psutil.Process) -> dict[int, psutil.Process]:
    ranks, parent = {} if _is_rank(process) else _ranks_below(process), process.parent()
    rank = _rank_of(process)
    if parent is not None and (_is_rank(process) or (rank is not None and len(ranks) < 2)):
        siblings = {}
        with suppress(psutil.AccessDenied):
            siblings = _ranks_below(parent)
        ranks = siblings if process in siblings.values() else ranks if rank is None else {rank: process}
    if not ranks:
        raise UsageError(
            f"Process {process.pid} is neither a rank nor a launcher: no Python process in or below it has RANK, "
            "LOCAL_RANK or SLURM_PROCID set, or came from mp.spawn."
        )
    return dict(sorted(ranks.items()))


def _stack(process: psutil.Process, files: SourceFiles) -> ev.Stack:
    threads = dump(process.pid, pausing=False)
    main = next(
        (t for t in threads if t.get("thread_name") == "MainThread" or t.get("os_thread_id") == process.pid), None
    )
    frames = (main or threads[-1])["frames"] if threads else []
    root = process.cwd()
    paths = (name if name[:1] == "<" else os.path.join(root, name) for name in (f["filename"] for f in frames))
    return files.stack([(path, f["line"], f["name"]) for path, f in zip(paths, frames, strict=True)][::-1])


def _sample(rank: int, process: psutil.Process, cpu: float) -> ev.StackSample:
    files, workers = SourceFiles(process.cwd()), list[ev.Stack]()
    for child in process.children()[:2]:
        with suppress(SpyError, psutil.Error):
            workers += filter(None, [in_worker(_stack(child, files))])
    state = machine.activity(cpu, suspended=process.status() == psutil.STATUS_STOPPED)
    return ev.StackSample(rank, _stack(process, files), state, tuple(workers))
