"""`distdebug.record` and `distdebug record`: start observing as soon as the process knows which rank it is."""

import os
import sys
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.errors import UsageError
from distdebug.probes.patches import Patches
from distdebug.probes.suite import Probes
from distdebug.rank import failures, targets
from distdebug.rank.observer import Observer
from distdebug.rank.protocol import Script
from distdebug.settings import how_often

_OWNER = "DISTDEBUG_RECORDING_PID"
"""A rank's children, such as spawned DataLoader workers, inherit its RANK and run its script's top again."""
_observer: Observer | None = None
_waiting = Patches()


def record(out: str | os.PathLike[str], *, silent_checks: str | None = None) -> None:
    """Record this rank in the folder `out`, for a job that torchrun, srun or any other launcher starts.

    Call it once on every rank, before or right after `init_process_group`. It only observes. If the recording cannot
    be written, the job goes on without it. Under `distdebug.launch`, which records anyway, it does nothing.
    """
    path = getattr(sys.modules["__main__"], "__file__", None)
    spawned = sys.modules["__main__"].__name__ == "__mp_main__" or "LOCAL_RANK" not in os.environ
    _begin(out, silent_checks, None if spawned or not path else Script(path, tuple(sys.argv[1:])))


def run(out: Path, silent_checks: str | None, script: Script) -> None:
    """Run a script in this process, as Python would."""
    if sys.path and sys.path[0] == os.getcwd():  # put there by `python -m distdebug`
        del sys.path[0]
    _begin(out, silent_checks, script)
    ours = sys.modules["__main__"]  # kept, since this call is running in it
    targets.new_main_module()
    try:
        targets.run_script(script, _observer.recorder if _observer else None)
    except BaseException as error:
        if _observer:
            _observer.end(error)
        if isinstance(error, SystemExit):
            raise
        failures.print_uncaught(error)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    del ours


def _begin(out: Any, silent_checks: str | None, script: Script | None) -> None:
    if not isinstance(out, (str, os.PathLike)):
        raise UsageError(f"record takes a folder's path, not {out!r}.")
    folder, checks = Path(out).expanduser().absolute(), how_often(silent_checks)
    if Probes.in_this_process:
        return

    def start(rank: int, nproc: int) -> None:
        global _observer
        os.environ[_OWNER] = str(os.getpid())
        try:
            _observer = Observer(folder, rank, nproc, checks, script.recipe() if script else None)
            if script and not script.is_module:
                _observer.recorder.stack([(os.path.abspath(script.path), 0, "")])
        except Exception as error:
            print(f"distdebug: rank {rank} goes on without a recording in {folder}: {error}", file=sys.stderr)

    def start_with_first_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature(original).bind(*args, **kwargs).arguments
        _waiting.close()
        start(given["group_rank"], given["group_size"])
        return c10d._new_process_group_helper(*args, **kwargs)

    # Some schedulers set RANK to the node's, for a program that then spawns its ranks. They set no LOCAL_RANK.
    told = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    _waiting.close()
    if dist.is_initialized():
        start(dist.get_rank(), dist.get_world_size())
    elif all(map(str.isdecimal, told)) and _OWNER not in os.environ:
        start(int(told[0]), int(told[1]))
    else:
        _waiting.wrap(c10d, "_new_process_group_helper", start_with_first_group)
