"""`distdebug.record` and `distdebug record`: start observing as soon as the process knows which rank it is."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from distdebug.errors import UsageError
from distdebug.options import checked
from distdebug.probes.recorder import Recorder
from distdebug.rank import targets
from distdebug.rank.protocol import Script
from distdebug.recording.sources import SourceFiles
from distdebug.recording.writer import EventWriter

if TYPE_CHECKING:
    from distdebug.rank.observer import Observer

_OWNER = "DISTDEBUG_RECORDING_PID"
"""A rank's children, such as spawned DataLoader workers, inherit its RANK and run its script's top again."""
_NO_RANK = (
    "distdebug: nothing was recorded, because this process was not a rank. If the script starts its own ranks, call "
    "distdebug.record(DIR) in them."
)
_observer: "Observer | None" = None
_waiting = ExitStack()


def record(out: str | os.PathLike[str], *, silent_checks: str | None = None) -> None:
    """Record this rank in the folder `out`, for a job that torchrun, srun or any other launcher starts.

    Call it once on every rank, before or right after `init_process_group`. It only observes. If the recording cannot
    be written, the job goes on without it. Under `distdebug.launch`, which records anyway, it does nothing.
    """
    path = getattr(sys.modules["__main__"], "__file__", None)
    spawned = sys.modules["__main__"].__name__ == "__mp_main__" or "LOCAL_RANK" not in os.environ
    _begin(
        out, silent_checks, None if spawned or not path else Script(path, tuple(sys.argv[1:])), SourceFiles(os.getcwd())
    )


def run(out: Path, silent_checks: str | None, script: Script) -> None:
    """Run a script in this process, as Python would."""
    if sys.path and sys.path[0] == os.getcwd():  # put there by `python -m distdebug`
        del sys.path[0]
    out, files = out.expanduser().absolute(), SourceFiles(os.getcwd())
    hook = _OnTorch(lambda: _begin(out, silent_checks, script, files))
    error: BaseException | None = None
    # The first to be registered is the last to run.
    atexit.register(lambda: _die_of_sigint() if isinstance(error, KeyboardInterrupt) else None)
    ours = sys.modules["__main__"]  # kept, since this call is running in it
    targets.new_main_module()
    try:
        # It only has to learn which files are the user's.
        targets.run_script(script, Recorder(0, EventWriter(Path(os.devnull)), files))
    except BaseException as raised:
        error = raised
    else:
        hook.fire()
        if _observer is None and os.environ.get(_OWNER) != str(os.getpid()):
            print(_NO_RANK, file=sys.stderr)
        return
    hook.fire()
    from distdebug.rank.observer import without_our_frames

    if _observer:
        _observer.end(error)
    if isinstance(error, SystemExit):
        raise error
    # Through the hook, which torch uses to put the rank before each line, and the program perhaps for more.
    sys.excepthook(type(error), error, without_our_frames(error))
    del ours
    sys.exit(1)


def _die_of_sigint() -> None:
    """As Python does after an uncaught KeyboardInterrupt."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


class _OnTorch:
    """Acts once the script has imported torch, which reads variables that the script may set first."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._pid = action, os.getpid()
        sys.meta_path.insert(0, self)
        if "torch" in sys.modules:
            self.fire()

    def fire(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if name == "torch" and finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch" and os.getpid() == self._pid:  # and not a fork of the rank
                    self.fire()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _begin(out: Any, silent_checks: str | None, script: Script | None, files: SourceFiles) -> None:
    if not isinstance(out, (str, os.PathLike)):
        raise UsageError(f"record takes a folder's path, not {out!r}.")
    folder, checks = Path(out).expanduser().absolute(), checked("silent_checks", silent_checks)
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    from distdebug.probes.patches import Patches
    from distdebug.probes.suite import Probes
    from distdebug.rank.observer import Observer

    if Probes.in_this_process:
        return

    def start(rank: int, nproc: int) -> None:
        global _observer
        os.environ[_OWNER] = str(os.getpid())
        try:
            _observer = Observer(folder, rank, nproc, checks, script.recipe() if script else None, files)
            if script and not script.is_module:
                _observer.recorder.stack([((*files.user_paths, os.path.abspath(script.path))[0], 0, "")])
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
        _waiting.enter_context(Patches()).wrap(c10d, "_new_process_group_helper", start_with_first_group)
