"""What a process under a watched command says about itself, and the names by which it finds the job."""

import os
import sys
from typing import NamedTuple

MEETING_PLACE = "DISTDEBUG_WATCH"
"""The variable that names the job's private folder, which holds its socket."""
SIMULATED_GPUS = "DISTDEBUG_SIMULATED_GPUS"
"""The variable that holds their number and the capacity of each, or 0 for no limit."""
STARTED_BY = "DISTDEBUG_STARTED_BY"
"""The variable that names the events of a launched rank, in the processes that it starts before it has a group."""
_CLAIMED = "DISTDEBUG_CLAIMED"
"""The variable that tells a rank's helpers that the RANK which they inherit is not theirs."""


class Claim(NamedTuple):
    """A process asks to be this rank of the job."""

    rank: int
    world_size: int
    batch: str = ""
    """The same for the processes of one mp.spawn, or of one of torchrun's attempts. Empty if that is not known."""
    certain: bool = False
    """Whether the numbers are final. mp.spawn's index, for one, need not be the rank given to init_process_group."""
    initializing: bool = False
    """Whether the process is about to call init_process_group."""
    joined_together: bool = False
    """Whether the parent waits for all its ranks at once, and so does not notice if a finished one is kept alive."""
    complete: bool = False
    """Whether the command can start no ranks besides those of this batch."""
    restarts: bool = False
    """Whether the launcher starts all ranks again if one fails."""


def claim_from_environment() -> Claim | None:
    """Return the rank that the launcher gave this process in its environment, if it did."""
    rank, local_rank, world_size = (_number(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    number = local_rank if rank is None else rank  # Lightning sets no RANK
    identity = f"{number} {world_size}"
    is_helper = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
    if number is None or not world_size or is_helper or os.environ.get(_CLAIMED) == identity:
        return None
    os.environ[_CLAIMED] = identity
    attempt, most = _number("TORCHELASTIC_RESTART_COUNT"), _number("TORCHELASTIC_MAX_RESTARTS")
    if attempt is None:
        # Some schedulers set RANK to the node's, for a program that then spawns its ranks. They set no LOCAL_RANK.
        return Claim(number, world_size, certain=rank is not None and local_rank is not None)
    batch = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {attempt}"
    return Claim(number, world_size, batch, certain=True, joined_together=True, restarts=attempt < (most or 0))


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def with_startup_hook(pythonpath: str | None) -> str:
    """Return a PYTHONPATH with which every Python runs `startup/sitecustomize.py`."""
    return os.pathsep.join(filter(None, [os.path.join(os.path.dirname(__file__), "startup"), pythonpath]))


def socket_path(meeting_place: str) -> str:
    return os.path.join(meeting_place, "socket")


def rank_marker(meeting_place: str, pid: int) -> str:
    """Return the file that exists if a process is a rank, so that its parent can tell without asking."""
    return os.path.join(meeting_place, f"rank-{pid}")
