"""Times the report on made-up recordings of a hang: of many ranks, and of long runs.

`python benchmarks/scale.py NAME...` runs only some of the `CASES`. The largest need 4 GB of disk and of memory.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec

import distdebug
from distdebug.options import Options
from distdebug.recording import events as ev
from distdebug.recording import segments
from distdebug.recording.folder import FORMAT, Folder, Manifest
from distdebug.recording.writer import EventWriter

ZERO = 1.7e9
encode = msgspec.json.Encoder().encode_lines


def definitions(nproc):
    yield from (ev.Started(0, "", t=ZERO), ev.Group("0", "0", tuple(range(nproc)), "nccl", True, t=ZERO))
    for id, op in enumerate(("barrier", "all_reduce")):
        yield ev.Site(id, (ev.Frame("train.py", 20 - id, "main", f"dist.{op}()", True),), t=ZERO)
        yield ev.Call(id, id, "0", op, t=ZERO)


def ops(numbers):
    for seq in numbers:
        t = ZERO + seq / 199
        yield ev.Issued(seq, 1, seq, t=t)
        yield ev.Completed(seq, since=t + 0.001, t=t + 0.003)


def hang(rank, nproc, seq):
    """The rank in the middle issues an all_reduce where the rest are in a barrier."""
    t = ZERO + seq / 199
    return encode([ev.Issued(0, int(rank == nproc // 2 - 1), seq, t=t), ev.Waiting((0,), "device", t, t=t)])


def folder_in(path, nproc, format, source):
    folder = Folder(Path(path))
    folder.manifest.write_bytes(encode([Manifest(format, nproc, "made up", ZERO, source=source)]))
    return folder


def write(path, nproc, collectives=1000):
    folder = folder_in(path, nproc, 1, "record")
    start = encode([*definitions(nproc), *ops(range(1, collectives))])
    for rank in range(nproc):
        folder.events(rank).write_bytes(start + hang(rank, nproc, collectives))


def write_long(path, nproc, collectives):
    """One rank goes through the real writer with the default limit. The others get copies of its files."""
    folder, most = folder_in(path, nproc, FORMAT, "launcher"), 0
    folder.journal.write_bytes(encode([ev.RunStarted(1, tuple(range(nproc)), fresh=True, t=ZERO - 1)]))
    others = time.process_time() - time.thread_time()
    with closing(EventWriter(folder.events(0), Options(nproc).bytes_for_each_rank)) as writer:
        for event in definitions(nproc):
            writer.write(event)
        for first in range(1, collectives, 1000):
            for event in ops(range(first, min(first + 1000, collectives))):
                writer.write(event)
            most = max(most, disk_use(folder.path))
    summarizing = time.process_time() - time.thread_time() - others
    print(f"(at most {most / 1e6:.0f} MB of disk, {1e6 * summarizing / collectives:.1f} µs an op to summarize)", end="")
    for file in list(folder.path.glob("rank0.*")):
        for rank in range(1, nproc):
            shutil.copy(file, file.with_name(file.name.replace("rank0", f"rank{rank}")))
    for rank in range(nproc):
        with segments.current(folder.events(rank)).open("ab") as file:
            file.write(hang(rank, nproc, collectives))


def disk_use(path):
    try:
        return sum(file.stat().st_size for file in path.iterdir())
    except FileNotFoundError:  # a segment has just been summarized
        return disk_use(path)


def write_whole(path, format, nproc=2, collectives=10**7):
    """The files keep everything, and are over the reader's limit."""
    folder = folder_in(path, nproc, format, "record")
    with folder.events(0).open("wb") as file:
        file.write(encode(definitions(nproc)))
        for first in range(1, collectives, 1000):
            file.write(encode(ops(range(first, min(first + 1000, collectives)))))
    for rank in reversed(range(nproc)):
        if rank:
            shutil.copy(folder.events(0), folder.events(rank))
        with folder.events(rank).open("ab") as file:
            file.write(hang(rank, nproc, collectives))


CASES = {
    "1024": ("1,024 ranks, 1,000 ops each", partial(write, nproc=1024)),
    "8192": ("8,192 ranks, 1,000 ops each", partial(write, nproc=8192)),
    "long": ("2 ranks, 10 million ops each", partial(write_long, nproc=2, collectives=10**7)),
    "long-8": ("8 ranks, 1 million ops each", partial(write_long, nproc=8, collectives=10**6)),
    "long-64": ("64 ranks, 1 million ops each", partial(write_long, nproc=64, collectives=10**6)),
    "format-1": ("2 ranks, 10 million ops each, in format 1", partial(write_whole, format=1)),
    "unlimited": ("2 ranks, 10 million ops each, with no limit", partial(write_whole, format=FORMAT)),
}


def diagnose(path):
    """The CPU time includes importing distdebug's reader and rules."""
    started, cpu = time.perf_counter(), time.process_time()
    finding = distdebug.load(path).report().findings[0]
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"    {cpu:.1f} s of CPU ({seconds:.1f} s in all), {peak:.0f} MB: {finding.summary}")


def main(names=CASES):
    print("Loading a recording of a hang, and reporting on it")
    for title, make in (CASES[name] for name in names):
        with tempfile.TemporaryDirectory() as folder:
            print(f"  {title}", end=" ", flush=True)
            make(folder)
            print(flush=True)
            for _ in range(3):
                subprocess.run([sys.executable, __file__, "--diagnose", folder], check=True)


if __name__ == "__main__":
    diagnose(sys.argv[2]) if sys.argv[1:2] == ["--diagnose"] else main(sys.argv[1:] or CASES)
