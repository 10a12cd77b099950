"""The questions that a job can ask its live ranks: `eval`, `compare`, `shards` and `profile`."""

import math
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from distdebug import options
from distdebug.errors import UsageError
from distdebug.launcher.comparing import compared
from distdebug.launcher.session import LiveSession
from distdebug.launcher.stacks import SpyError, py_spy
from distdebug.launcher.targets import checked_code
from distdebug.launcher.temporary import temporary_folder
from distdebug.rank import protocol as p
from distdebug.rank.shipping import unwrap
from distdebug.recording.events import Stack
from distdebug.recording.sources import SourceFiles
from distdebug.views.comparison import Comparison
from distdebug.views.profile import Profile
from distdebug.views.shards import Shard, Shards
from distdebug.views.values import Appearance, NoValue, Values

_ELEMENTS_COMPARED = 1 << 23
"""How many elements `compare` copies from all the ranks together."""
_FRAME = re.compile(r"(.+?) \((.+):(\d+)\)")
Ranks = tuple[int, ...]


def values(session: LiveSession, expression: str, ranks: Ranks, timeout: float | None) -> Values:
    parcels = _evaluate(session, expression, ranks, timeout)
    copies = {rank: NoValue(it.text) if it.failed else unwrap(it) for rank, it in parcels.items()}
    looks = {rank: Appearance(it.text, it.checksum, it.borrowed, it.remembered) for rank, it in parcels.items()}
    return session.labelled(Values(expression, copies, looks))


def _evaluate(session: LiveSession, code: str, ranks: Ranks, timeout: float | None, budget: int = 0) -> dict[int, Any]:
    seconds = timeout or threading.TIMEOUT_MAX - 1
    with session.read() as recording:
        # Between cells, the ranks are only idle.
        is_idle = recording.run.cell and session.verdict.status in ("ok", "interrupted") and not recording.missed_goal
        finished = tuple(rank.number for rank in recording.ranks if rank.finished and not is_idle)
    request = p.Evaluate(checked_code(code, "eval"), seconds, session.frame_depth, budget, finished)
    silence = p.Refusal("no answer: the rank holds the GIL or is stopped; see job.stacks()")
    replies = dict.fromkeys(ranks, silence) | session.ask(request, ranks, seconds + 0.5)
    return {n: p.Parcel(it.reason, failed=True) if isinstance(it, p.Refusal) else it for n, it in replies.items()}


def compare(session: LiveSession, expression: str, ranks: Ranks, timeout: float | None) -> Comparison:
    digests = _evaluate(session, expression, ranks, timeout, _ELEMENTS_COMPARED // session.nproc)
    for rank, reply in digests.items():
        if isinstance(reply, p.Parcel):
            raise UsageError(f"Cannot compare `{expression}`: on rank {rank}, {reply.text}.")
    return session.labelled(compared(expression, digests))


def shards(session: LiveSession, name: str, ranks: Ranks) -> Shards:
    found: list[Shard] = []
    for rank, reply in session.ask(p.ListShards(name), ranks, timeout=30).items():
        if isinstance(reply, p.Refusal):
            raise UsageError(f"Rank {rank} could not list its shards: {reply.reason}.")
        found += (Shard(rank, **vars(shard) | {"local": shard.local and unwrap(shard.local)}) for shard in reply)
    return session.labelled(Shards(found))


def profile(session: LiveSession, seconds: float, ranks: Ranks) -> Profile:
    """Count how often py-spy sees each rank's main thread in each stack, waiting or not."""
    duration = math.ceil(options.seconds("seconds", seconds) or 3)
    session.require_ranks()
    workers, files = session.workers, session.stack_taker().files
    pids = {n: it.pid for n, it in workers.processes().items() if n in ranks and workers.ranks[n].poll() is None}
    try:
        with ThreadPoolExecutor(len(pids) or 1) as pool:
            texts = list(pool.map(lambda pid: _record(pid, duration), pids.values()))
    except (SpyError, OSError) as error:
        raise UsageError(f"py-spy could not profile the ranks ({error}): see `distdebug doctor`.") from None
    return session.labelled(Profile({rank: _parse(text, files) for rank, text in zip(pids, texts, strict=True)}))


def _record(pid: int, seconds: int) -> str:
    with temporary_folder() as folder:
        output = Path(folder, "stacks")
        flags = ["--format=raw", "--threads", "--idle", "--nonblocking", "--full-filenames", "--rate=50"]
        py_spy(["record", *flags, f"--duration={seconds}", f"--pid={pid}", f"--output={output}"], seconds + 30)
        return output.read_text(errors="replace")


def _parse(text: str, files: SourceFiles) -> Counter[Stack]:
    counts: Counter[Stack] = Counter()
    for line in text.splitlines():
        stack, _, count = line.rpartition(" ")
        thread, *frames = stack.split(";")
        matches = filter(None, map(_FRAME.fullmatch, frames))
        positions = [(match[2], int(match[3]), match[1]) for match in matches]
        # Without pausing the rank, py-spy cannot always tell a thread's name.
        if "MainThread" in thread or any(function == "serve" for _, _, function in positions):
            counts[files.stack(positions)] += int(count)
    return counts
