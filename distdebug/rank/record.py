"""`distdebug.record` and `distdebug record`: start observing as soon as the process knows which rank it is."""

import atexit
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from distdebug.errors import UsageError
from distdebug.options import Options
from distdebug.probes.frames import without_our_frames
from distdebug.rank import targets
from distdebug.rank.claims import MEETING_PLACE
from distdebug.rank.protocol import Script
from distdebug.recording.sources import SourceFiles

if TYPE_CHECKING:
    from distdebug.rank.observer import Observer

_OWNER = "DISTDEBUG_RECORDING_PID"
"""Names the process that records, since a spawned DataLoader worker inherits RANK and runs the script's top again."""
_NO_RANK = (
    "distdebug: nothing was recorded, because this process was not a rank. If the script starts its own ranks, call "
    "distdebug.record(DIR) in them."
)
_observer: "Observer | None" = None
_waiting = ExitStack()


def record(
    out: str | os.PathLike[str], *, silent_checks: str | None = None, recording_limit: int | str | None = None
) -> None:
    """Record this rank in the folder `out`, for a job that torchrun, srun or any other launcher starts.

    Call it once on every rank, before or right after `init_process_group`. It only observes. If the recording cannot
    be written, the job goes on without it. Under `launch` and `watch`, which record anyway, it does nothing.
    """
    if not isinstance(out, (str, os.PathLike)):
        raise UsageError(f"record takes a folder's path, not {out!r}.")
    path = getattr(sys.modules["__main__"], "__file__", None)
    spawned = sys.modules["__main__"].__name__ == "__mp_main__" or "LOCAL_RANK" not in os.environ
    script, files = None if spawned or not path else Script(path, tuple(sys.argv[1:])), SourceFiles(os.getcwd())
    if path:
        files.claim(os.path.abspath(path))
    options = Options.of(1, silent_checks=silent_checks, recording_limit=recording_limit)
    _begin(Path(out).expanduser().absolute(), options, script, files)


def run(out: Path, script: Script, **given: Any) -> None:
    """Run a script in this process, as Python would."""
    if sys.path and sys.path[0] == os.getcwd():  # put there by `python -m distdebug`
        del sys.path[0]
    out, files, pid = out.expanduser().absolute(), SourceFiles(os.getcwd()), os.getpid()
    options = Options.of(1, **given)

    @cache
    def begin() -> None:
        if os.getpid() == pid:  # and not a fork of the rank
            _begin(out, options, script, files)

    # Not before, because the script may first set variables that torch reads when it is imported.
    wrapt.register_post_import_hook(lambda _torch: begin(), "torch")
    error: BaseException | None = None
    # The first to be registered is the last to run.
    atexit.register(lambda: _die_of_sigint() if isinstance(error, KeyboardInterrupt) else None)
    ours = sys.modules["__main__"]  # kept, since this call is running in it
    targets.new_main_module()
    try:
        targets.run_script(script, files)
    except BaseException as raised:
        error = raised
    else:
        begin()
        if _observer is None and os.environ.get(_OWNER) != str(os.getpid()):
            print(_NO_RANK, file=sys.stderr)
        return
    begin()
    if _observer:
        _observer.end(error)
    if isinstance(error, SystemExit):
        raise error
    # Through the hook, which torch uses to put the rank before each line, and the program perhaps for more.
    sys.excepthook(type(error), error, without_our_frames(error))
    del ours
    sys.exit(1)


def _die_of_sigint() -> None:
    """End as Python does after an uncaught KeyboardInterrupt."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _begin(folder: Path, options: Options, script: Script | None, files: SourceFiles) -> None:
    """Start observing now if the process knows its rank, and otherwise when it makes its first group."""
    with _without_recording_on_error(folder):
        import torch.distributed as dist
        from torch.distributed import distributed_c10d as c10d

        from distdebug.probes import suite
        from distdebug.probes.patches import Patches
        from distdebug.rank.observer import Observer

        def start(rank: int, nproc: int) -> None:
            global _observer
            os.environ[_OWNER] = str(os.getpid())
            recipe = script.recipe() if script else None
            _observer = Observer(folder, rank, replace(options, nproc=nproc), recipe, files)
            if script and not script.is_module:
                _observer.recorder.stack([((*files.user_paths, os.path.abspath(script.path))[0], 0, "")])

        def start_with_first_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            _waiting.close()
            with _without_recording_on_error(folder):
                given = signature(original).bind(*args, **kwargs).arguments
                start(given["group_rank"], given["group_size"])
            return c10d._new_process_group_helper(*args, **kwargs)

        if suite.contexts or MEETING_PLACE in os.environ:
            return
        # Some schedulers set RANK to the node's, for a program that then spawns its ranks. They set no LOCAL_RANK.
        told = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        _waiting.close()
        if dist.is_initialized():
            start(dist.get_rank(), dist.get_world_size())
        elif all(map(str.isdecimal, told)) and _OWNER not in os.environ:
            start(int(told[0]), int(told[1]))
        else:
            _waiting.enter_context(Patches()).wrap(c10d, "_new_process_group_helper", start_with_first_group)


@contextmanager
def _without_recording_on_error(folder: Path) -> Iterator[None]:
    """Neither an unwritable folder nor a torch that distdebug does not know may stop the user's job."""
    try:
        yield
    except Exception as error:
        os.environ[_OWNER] = str(os.getpid())
        print(f"distdebug: this rank goes on without a recording in {folder}: {error}", file=sys.stderr)
