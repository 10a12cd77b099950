"""`distdebug.attach`: one look at the ranks of a job that was never instrumented. It only reads."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from numbers import Integral

import msgspec
import psutil

import distdebug
from distdebug.errors import UsageError
from distdebug.launcher import nvml
from distdebug.launcher.stacks import SpyError, dump
from distdebug.recorded import RecordedJob
from distdebug.recording import events as ev
from distdebug.recording import opening
from distdebug.recording.folder import FORMAT, MOST_RANKS, Folder, Manifest
from distdebug.recording.tracebacks import Files, in_worker
from distdebug.recording.writer import EventWriter
from distdebug.words import printable

_RIGHTS = (
    "Reading another process needs ptrace rights. Run this as root (`sudo env PATH=$PATH distdebug attach PID`), or "
    "set kernel.yama.ptrace_scope to 0; in Docker or Kubernetes, add the capability SYS_PTRACE."
)


def attach(pid: int) -> RecordedJob:
    """Take the stacks of a running job's ranks on this machine, from the id of its launcher or of one rank."""
    if not isinstance(pid, Integral) or isinstance(pid, bool) or not 0 < pid < 2**31:
        raise UsageError(f"attach takes a process id, not {pid!r}.")
    try:
        ranks = _ranks(psutil.Process(int(pid)))
        for process in ranks.values():
            process.cpu_percent()
        time.sleep(0.3)
        loads = {rank: (process.cpu_percent(), process.memory_info().rss) for rank, process in ranks.items()}
        with ThreadPoolExecutor(4) as pool:
            seen = list(pool.map(lambda rank: _see(rank, ranks[rank], loads[rank][0]), ranks))
        first = ranks[min(ranks)]
        world = first.environ().get("WORLD_SIZE", "")
        script = next((word for word in first.cmdline()[1:] if word.endswith(".py")), f"process {pid}")
    except psutil.NoSuchProcess as error:
        raise UsageError(f"There is no process {error.pid}.") from None
    except psutil.AccessDenied as error:
        raise UsageError(f"Process {error.pid} may not be read. {_RIGHTS}") from None
    except SpyError as error:
        advice = _RIGHTS if "ermi" in str(error) else "See `distdebug doctor`."
        raise UsageError(f"py-spy could not read the ranks ({error}). {advice}") from None
    nproc = max(max(ranks) + 1, int(world) if world.isdecimal() and int(world) <= MOST_RANKS else 0)
    folder = opening.temporary(f"a look at process {pid}")
    manifest = Manifest(FORMAT, nproc, printable(script), time.time(), distdebug.__version__, socket.gethostname())
    _write(folder, manifest, ranks, seen, loads)
    return RecordedJob(folder)


def _rank_of(process: psutil.Process) -> int | None:
    with suppress(psutil.NoSuchProcess):
        env = process.environ()
        number = next(filter(None, map(env.get, ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))), "")
        if number.isdecimal() and int(number) < MOST_RANKS and "python" in os.path.basename(process.exe()).lower():
            return int(number)
    return None


def _ranks_below(launcher: psutil.Process) -> dict[int, psutil.Process]:
    """Of the processes with one rank's number, its workers are those that have the rank as their parent."""
    ranks: dict[int, psutil.Process] = {}
    level = launcher.children()
    while level:
        for process in level:
            if (rank := _rank_of(process)) is not None:
                ranks.setdefault(rank, process)
        level = [child for process in level if process not in ranks.values() for child in process.children()]
    # mp.spawn gives its ranks no variables, and starts them in order. srun gives torchrun the node's number.
    spawned = [each for each in launcher.children() if "--multiprocessing-fork" in each.cmdline()]
    if len(ranks) == 1 and not spawned and len(inner := _ranks_below(next(iter(ranks.values())))) > 1:
        return inner
    return ranks if len(ranks) > 1 or not spawned else dict(enumerate(sorted(spawned, key=lambda each: each.pid)))


def _ranks(process: psutil.Process) -> dict[int, psutil.Process]:
    ranks, parent = _ranks_below(process), process.parent()
    if len(ranks) < 2 and parent is not None:
        with suppress(psutil.AccessDenied):
            siblings = (
                _ranks_below(parent) if _rank_of(process) is not None or "spawn" in str(process.cmdline()) else {}
            )
            ranks = siblings if process in siblings.values() else ranks
    if not ranks:
        raise UsageError(
            f"Process {process.pid} is neither a rank nor a launcher: no Python process in or below it has RANK or "
            "SLURM_PROCID set, or came from mp.spawn."
        )
    return dict(sorted(ranks.items()))


def _stack(process: psutil.Process, files: Files) -> ev.Stack:
    threads = dump(process.pid, pausing=False)
    main = next(
        (t for t in threads if t.get("thread_name") == "MainThread" or t.get("os_thread_id") == process.pid), None
    )
    frames = (main or threads[-1])["frames"] if threads else []
    root = process.cwd()
    paths = (name if name[:1] == "<" else os.path.join(root, name) for name in (f["filename"] for f in frames))
    return files.stack([(path, f["line"], f["name"]) for path, f in zip(paths, frames, strict=True)][::-1])


def _see(rank: int, process: psutil.Process, cpu: float) -> ev.Seen:
    files, workers = Files(process.cwd()), list[ev.Stack]()
    for child in process.children()[:2]:
        with suppress(SpyError, psutil.Error):
            workers += filter(None, [in_worker(_stack(child, files))])
    stopped = process.status() == psutil.STATUS_STOPPED
    return ev.Seen(
        rank, _stack(process, files), "stopped" if stopped else "busy" if cpu > 15 else "idle", tuple(workers)
    )


def _write(
    folder: Folder,
    manifest: Manifest,
    ranks: dict[int, psutil.Process],
    seen: list[ev.Seen],
    loads: dict[int, tuple[float, int]],
) -> None:
    manifest.source = "attach"
    folder.manifest.write_bytes(msgspec.json.encode(manifest))
    for each in seen:
        with closing(EventWriter(folder.events(each.rank))) as writer:
            writer.write(ev.Started(ranks[each.rank].pid, ""))
            writer.write(each)
    pids = {process.pid: rank for rank, process in ranks.items()}
    with nvml.session() as gpus, closing(EventWriter(folder.journal)) as writer:
        writer.write(ev.Sampled(loads, tuple(nvml.read(index, pids) for index in range(gpus))))
