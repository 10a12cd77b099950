"""Times the diagnosis of made-up recordings of many ranks, each with 1,000 collectives."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

import distdebug
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder, Manifest


def write(path, nproc, collectives=1000):
    """The rank in the middle issues an all_reduce where the rest are in a barrier."""
    folder, encoder = Folder(Path(path)), msgspec.json.Encoder()
    folder.manifest.write_bytes(encoder.encode(Manifest(1, nproc, "made up", 1e9, source="record")))
    common = [ev.Started(0, "", t=1e9), ev.Group("0", "0", tuple(range(nproc)), "nccl", True)]
    for id, op in enumerate(("barrier", "all_reduce")):
        common += [
            ev.Site(id, (ev.Frame("train.py", 20 - id, "main", f"dist.{op}()", True),)),
            ev.Call(id, id, "0", op),
        ]
    for seq in range(1, collectives):
        t = 1e9 + seq / 7
        common += [ev.Issued(seq, 1, seq, t=t), ev.Completed(seq, since=t + 0.001, t=t + 0.01)]
    start, t = encoder.encode_lines(common), 1e9 + collectives
    for rank in range(nproc):
        end = [ev.Issued(0, int(rank == nproc // 2 - 1), collectives, t=t), ev.Waiting((0,), "device", t, t=t)]
        folder.events(rank).write_bytes(start + encoder.encode_lines(end))


def diagnose(path):
    started = time.perf_counter()
    report = distdebug.load(path).report()
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{seconds:5.1f} s  {peak:.2f} GiB  {report.findings[0].summary}")


def main():
    print("Diagnosis of a recording with 1,000 collectives on each rank")
    for nproc in (256, 512, 1024):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, nproc)
            print(f"  {nproc:4} ranks:", end=" ", flush=True)
            subprocess.run([sys.executable, __file__, folder], check=True)


if __name__ == "__main__":
    diagnose(sys.argv[1])
