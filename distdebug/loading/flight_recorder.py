"""Converts PyTorch's Flight Recorder dumps into a recording. `recording.opening` runs it as a program."""

import gc
import io
import math
import os
import pickle
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from distdebug._version import __version__
from distdebug.loading import DUMP_NAME
from distdebug.recording import events as ev
from distdebug.recording.folder import FORMAT, MOST_RANKS, Folder, Manifest
from distdebug.recording.issuers import DDP_REDUCER, Caller, identify
from distdebug.recording.sources import SourceFiles
from distdebug.text.words import printable, shorten

_MOST_MEMORY = 4 * 2**30
_OPS = (
    "barrier",
    "all_gather",
    "reduce_scatter",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}
_Shapes = tuple[Annotated[tuple[int, ...], Meta(max_length=64)], ...]


class _Frame(Struct, frozen=True, gc=False):
    filename: str
    line: int
    name: str


class _Entry(Struct, gc=False):
    process_group: tuple[str, str]
    collective_seq_id: int
    profiling_name: str
    time_created_ns: int
    input_sizes: _Shapes = ()
    output_sizes: _Shapes = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    p2p_seq_id: int = 0
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    time_discovered_completed_ns: int | None = None
    record_id: int = -1
    thread_name: str = ""
    frames: Annotated[tuple[_Frame, ...], Meta(max_length=1000)] = ()

    @property
    def done(self) -> bool:
        """gloo never changes an entry's state."""
        return self.state == "completed" or (self.retired and self.profiling_name.startswith("gloo"))

    @property
    def number(self) -> tuple[str, bool, int]:
        return self.process_group[0], self.is_p2p, self.p2p_seq_id if self.is_p2p else self.collective_seq_id


class _Config(Struct):
    ranks: str = "[]"


class _Dump(Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a dump holds only data")


def _read(path: Path) -> _Dump:
    data = path.read_bytes()
    if data.lstrip()[:1] == b"{":
        return msgspec.json.decode(data, type=_Dump)
    return msgspec.convert(_DataOnly(io.BytesIO(data)).load(), _Dump)


@dataclass
class _Job:
    """What is known only once every dump has been read."""

    members: dict[str, set[int]] = field(default_factory=dict)
    defaults: set[str] = field(default_factory=set)
    backends: dict[str, str] = field(default_factory=dict)
    latest: dict[str, dict[int, int]] = field(default_factory=dict)
    """By group, then rank: the number of its last collective."""
    stacks: dict[tuple[_Frame, ...], tuple[ev.Stack, Caller]] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    whole: bool = True
    """Whether no rank's ring buffer has dropped an entry."""

    def stack(self, frames: tuple[_Frame, ...]) -> tuple[ev.Stack, Caller]:
        if frames not in self.stacks:
            files = SourceFiles("", local=False)
            files.find_torch(frame.filename for frame in frames)
            inside = [*(files.is_users(frame.filename) for frame in frames), True].index(True)
            caller = identify([f"{frame.filename}:{frame.name}" for frame in frames[:inside]])
            self.stacks[frames] = files.stack([(f.filename, f.line, f.name) for f in reversed(frames)]), caller
        return self.stacks[frames]

    def learn(self, rank: int, dump: _Dump) -> None:
        self.whole &= all(entry.record_id == 0 for entry in dump.entries[:1])
        for name, config in dump.pg_config.items():  # gloo's is incomplete, and has no names
            if (name or "?") + config.ranks not in self.listed:
                self.listed.add((name or "?") + config.ranks)
                ranks = (int(number) for number in re.findall(r"\d{1,5}", config.ranks))
                self.members.setdefault(name, set()).update(each for each in ranks if each < MOST_RANKS)
        for entry in {(entry.process_group, entry.is_p2p): entry for entry in dump.entries}.values():
            name, description = entry.process_group
            self.members.setdefault(name, set()).add(rank)
            self.backends[name] = entry.profiling_name.partition(":")[0]
            self.defaults.update([name] if description == "default_pg" else [])
            if not entry.is_p2p:
                self.latest.setdefault(name, {})[rank] = entry.collective_seq_id


def _details(entry: _Entry, members: list[int]) -> dict[str, Any] | None:
    """The fields of its `Call`. A dump has no root and no reduce op, and no splits for all_to_all."""
    name = (
        entry.profiling_name.partition(":")[2]
        .lower()
        .replace("allreduce", "all_reduce")
        .replace("allgather", "all_gather")
    )
    if ends := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", name):
        op, peer = ends[1], members[int(ends[2])] if int(ends[2]) < len(members) else None
    else:
        op, peer = next((op for op in _OPS if op in name), ""), None
    if not op or op == "barrier":
        return {"op": op} if op else None
    # What a rank gets from a scatter is among the inputs in NCCL's entry, and among the outputs in gloo's.
    by_output = op == "all_gather" or entry.profiling_name == "gloo:scatter"
    agreed = entry.output_sizes if by_output else entry.input_sizes
    dtype = (*entry.input_dtypes, *entry.output_dtypes, "")[0]
    sizes = () if op == "all_to_all" else (sum(map(math.prod, agreed)),)
    shapes = entry.input_sizes or entry.output_sizes
    return {"op": op, "peer": peer, "shapes": shapes, "dtype": _DTYPES.get(dtype, dtype.lower()), "sizes": sizes}


def _done(entries: list[_Entry]) -> Iterator[tuple[str, bool, int]]:
    """Coalesced ops share a number, and only the entry that closes them is kept up to date."""
    for before, entry in zip([*entries[:1], *entries], entries, strict=False):
        # The entry that closes a batch of transfers repeats the number of the collective before it.
        closes = entry.profiling_name == "nccl:coalesced" and before.is_p2p and before.p2p_seq_id == entry.p2p_seq_id
        if entry.done:
            yield before.number if closes else entry.number


def _events(dump: _Dump, job: _Job, members: dict[str, list[int]]) -> Iterator[ev.Event]:
    t = dump.entries[0].time_created_ns / 1e9 if dump.entries else 0.0
    done = set(_done(dump.entries))
    calls: dict[object, int | None] = {}
    issued, transfers, unfinished = set[object](), dict[object, int](), []
    for id, entry in enumerate(dump.entries, 1):
        group, t = entry.process_group[0], entry.time_created_ns / 1e9
        number = entry.number
        # A ring drops different transfers at the two ends, and then only unfinished ones can be paired.
        if (number in done and not job.whole) if entry.is_p2p else number in issued:
            continue
        key = (group, entry.profiling_name, entry.input_sizes, entry.output_sizes, entry.input_dtypes, entry.frames)
        call = calls.get(key, 0)
        if call == 0:
            details = _details(entry, members[group])
            call = calls[key] = details and id  # type: ignore[assignment]
            if details:
                stack, caller = job.stack(entry.frames)
                # On a GPU, DDP's reducer runs in autograd's own thread, which has no Python frames.
                reduces = not entry.frames and entry.thread_name.startswith("pt_autograd")
                _, issuer, role, via = DDP_REDUCER if reduces else caller
                device = "cpu" if job.backends[group] == "gloo" else "cuda"
                yield ev.Site(id, stack, t=t)
                yield ev.Call(id, id, group, device=device, issuer=issuer, role=role, via=via, t=t, **details)
        if not call:
            continue
        issued.add(number)
        if entry.is_p2p:
            transfers[group, entry.profiling_name] = transfers.get((group, entry.profiling_name), 0) + 1
        yield ev.Issued(id, call, transfers[group, entry.profiling_name] if entry.is_p2p else number[2], t=t)
        if number in done and not (entry is dump.entries[-1] and _timed_out(entry, job)):
            yield ev.Completed(id, t=(entry.time_discovered_completed_ns or entry.time_created_ns) / 1e9)
        else:
            unfinished.append((id, t, number))
    if unfinished:  # the host runs ahead, so the oldest is the one that it waits for
        _, since, oldest = unfinished[0]
        yield ev.Waiting(tuple(id for id, _, number in unfinished if number == oldest), "blocked", since, t=t)


def _timed_out(entry: _Entry, job: _Job) -> bool:
    """gloo also retires an op that fails. One that needs every rank cannot have ended well without one."""
    needs_all = entry.profiling_name in ("gloo:all_reduce", "gloo:barrier", "gloo:all_gather")
    return needs_all and min(job.latest[entry.process_group[0]].values()) == entry.collective_seq_id - 1


def convert(paths: list[Path], folder: Folder) -> Iterator[str]:
    """Yields a sentence for each file that cannot be read."""
    job, dumps = _Job(), {}
    frames: dict[tuple[_Frame, ...], tuple[_Frame, ...]] = {}
    for path in paths:
        rank = int(match[2]) if (match := DUMP_NAME.fullmatch(path.name)) else 0
        try:
            if rank >= MOST_RANKS:
                raise ValueError(f"its name ends in {rank}, which is no rank")
            dumps[rank] = dump = _read(path)
        except Exception as error:  # an unpickler raises nearly anything
            yield printable(f"{path} cannot be read: {shorten(str(error) or type(error).__name__, 200)}.")
            continue
        job.learn(rank, dump)
        for entry in dump.entries:  # equal stacks are most of a dump
            entry.frames = frames.setdefault(entry.frames, entry.frames)
    if not dumps:
        return
    nproc = 1 + max(*dumps, 0, *(rank for ranks in job.members.values() for rank in ranks))
    members = {name: list(range(nproc)) if name in job.defaults else sorted(job.members[name]) for name in job.backends}
    created = min((dump.entries[0].time_created_ns / 1e9 for dump in dumps.values() if dump.entries), default=0.0)
    encoder = msgspec.json.Encoder()
    for rank, dump in dumps.items():
        groups = (
            ev.Group(name, name, tuple(members[name]), job.backends[name], name in job.defaults, t=created)
            for name in job.backends
            if name in job.defaults or rank in job.members[name]
        )
        events = [ev.Started(0, "", t=created), *groups, *_events(dump, job, members)]
        folder.events(rank).write_bytes(encoder.encode_lines(events))
    manifest = Manifest(FORMAT, nproc, "Flight Recorder dumps", created, __version__, source="dump")
    folder.manifest.write_bytes(encoder.encode(manifest))


def main() -> None:
    """Reads the folder and the dumps' paths from stdin, and prints what could not be read."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    gc.disable()
    folder, *paths = (Path(os.fsdecode(name)) for name in sys.stdin.buffer.read().split(b"\0"))
    for problem in convert(paths, Folder(folder)):
        print(problem.replace("\n", " "))
