"""What every probe is, and what the probes of a rank share."""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from inspect import BoundArguments
from typing import Any, ClassVar, Concatenate, NamedTuple, ParamSpec, TypeVar

from torch.compiler import is_compiling

from distdebug.probes import inventory
from distdebug.probes.frames import is_from_signal_handler
from distdebug.probes.models import Model, Models
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.issuers import Caller

P = ParamSpec("P")
T = TypeVar("T")

Outcome = tuple[Any, BaseException | None]
"""How an observed call ended: its result, and its error."""
Observation = Generator[BoundArguments | None, Outcome, None]


@dataclass
class Forward:
    """A call of a model by the user's code. Calls of its submodules are not forwards of their own."""

    module: Any
    model: Model
    step: ev.Step
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def inputs(self) -> list[inventory.Item]:
        """The tensors among the arguments."""
        return inventory.of_inputs(self.module, self.args, self.kwargs)


class Replication(NamedTuple):
    """What keeps a parameter equal on the ranks. The fields are those of `events.Replica`."""

    sync: ev.Sync
    group: str = ""
    site: int | None = None


@dataclass(frozen=True)
class Settings:
    nproc: int
    folder: Folder
    silent_checks: str
    local_rank: int
    epoch: int = 0
    signatures_fd: int | None = None
    """The file in which ranks compare their ops. Only ranks that distdebug launched have one."""

    @property
    def launched(self) -> bool:
        """Whether distdebug launched the rank. Otherwise no probe may hold it, pause it or change its job."""
        return self.signatures_fd is not None


class Context:
    """A rank's probes, and their way to the recording and to each other."""

    def __init__(self, recorder: Recorder, settings: Settings) -> None:
        self.recorder = recorder
        self.settings = settings
        self.models = Models(recorder.files)
        self.probes: list[Probe] = []
        """The probes that are on."""
        self.failures: list[str] = []
        self._instances: dict[Any, Any] = {}
        self._listeners: dict[Any, list[tuple[Probe, Any]]] = {}

    def get(self, kind: Callable[["Context"], T]) -> T:
        """Return this rank's one instance of a probe, or of any other class that is made from a context."""
        if kind not in self._instances:
            self._instances[kind] = kind(self)
        return self._instances[kind]

    def call(self, hook: Callable[Concatenate["Probe", P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call a hook, such as `Probe.on_forward`, on each probe that defines it. Returns the answers."""
        answers = []
        for probe, method in self._listeners.get(hook) or self.listeners(hook):
            try:
                answers.append(method(probe, *args, **kwargs))
            except Exception as error:
                probe.turn_off(error)
        return answers

    def listeners(self, hook: Callable[..., Any]) -> "list[tuple[Probe, Any]]":
        """Return the probes that define a hook, each with its function."""
        found = self._listeners.get(hook)
        if found is None:
            methods = ((probe, getattr(type(probe), hook.__name__)) for probe in self.probes)
            found = self._listeners[hook] = [(probe, method) for probe, method in methods if method is not hook]
        return found

    def set_probes(self, probes: "list[Probe]") -> None:
        self.probes, self._listeners = probes, {}

    def report_failure(self, name: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {error}"
        self.failures.append(f"The {name} probe failed and is off, so this report may miss a fault ({cause}).")
        self.recorder.write(ev.Notice(self.failures[-1]))


class Probe:
    """One observer. A subclass in any file under `probes/` is found and installed, and is listed nowhere else.

    A probe must not change the job's results or keep its tensors alive. If its code raises, in a hook, in `install`
    or in anything given to `observe`, `bracket` or `guarded`, the probe is turned off with a note and the job goes on.
    """

    name: ClassVar[str] = ""
    """What notes call the probe. A class with no name is only a base for others."""
    module: ClassVar[str] = "torch"
    """The probe is installed once the job has imported this module."""
    is_silent_check: ClassVar[bool] = False
    """Whether `silent_checks="off"` leaves the probe out."""
    callers: ClassVar[tuple[Caller, ...]] = ()
    """The library's frames that issue collectives."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.patches = Patches()
        self.off = False

    def install(self) -> None:
        """Patch the library, with `self.observe` or `self.patches`."""

    # Hooks. A probe defines those that it needs.

    def on_run_start(self, run: int) -> None:
        """A script, a function or a cell is about to run."""

    def on_run_end(self) -> None: ...

    def on_exit(self) -> None:
        """The interpreter is about to exit. Let go of torch's objects, so that they end in the usual order."""

    def on_tick(self) -> None:
        """Called several times a second while the job runs, from another thread."""

    def on_sample(self) -> None:
        """Called when the timeline is due for a sample, from another thread."""

    def on_worker_batch(self, iterator: Any, batch: Any) -> None:
        """A DataLoader with several workers has yielded a batch."""

    def on_forward(self, forward: Forward) -> None: ...

    def on_inner_output(self, module: Any, output: Any) -> None:
        """A submodule has returned, within a forward. This is called very often, and has to be quick."""

    def on_output(self, module: Any, output: Any) -> None:
        """A model has returned from a forward. Its submodules' outputs go to `on_inner_output`."""

    def on_recompute(self, module: Any) -> None:
        """A module's forward is running within a backward."""

    def on_backward(self, losses: Any, site: int) -> None: ...

    def on_backward_end(self) -> None: ...

    def on_optimizer_start(self, optimizer: Any) -> None: ...

    def on_optimizer_end(self, optimizer: Any) -> None: ...

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        """A collective, send or recv is about to be issued on these tensors."""

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        """An exception has ended the run. Add to `error` whatever its frames show."""

    def on_recovery(self) -> list[str]:
        """The groups were rebuilt after an interrupt. Repair what can be, and return what the user has to mend."""
        return []

    def replication(self) -> dict[int, Replication | None]:
        """Say, by their ids, what keeps the library's parameters equal. None for those that are meant to differ."""
        return {}

    def microbatch_in(self, tensors: Any) -> ev.Microbatch | None:
        """Say which microbatch a pipeline is about to send or receive in these tensors."""
        return None

    def skipped_reduction(self, optimizer: Any) -> tuple[ev.Unreduced, int] | None:
        """Say why the gradients of the step that is beginning were not reduced, and at which forward's site."""
        return None

    # Tools.

    def turn_off(self, error: Exception) -> None:
        if is_from_signal_handler(error):  # it only happened to arrive here, and belongs to the job
            raise error
        if not self.off:
            self.off = True
            self.context.set_probes([probe for probe in self.context.probes if probe is not self])
            self.context.report_failure(self.name, error)

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """Make a function of this probe safe to give to torch as a hook. It is skipped outside the job's own code."""

        def hook(*args: Any) -> None:
            recorder = self.recorder  # its `active` is spelled out, which saves a call
            if not (is_compiling() or self.off) and recorder.in_rank and not recorder.thread.inspecting:
                try:
                    function(*args)
                except Exception as error:
                    self.turn_off(error)

        return uncompiled(hook)

    def observe(self, owner: Any, name: str, observer: Callable[..., Observation]) -> None:
        """Watch the calls of `owner.name`.

        `observer` is a generator that is given the call's arguments. The call is made at its `yield`, which returns
        the `Outcome`, and is made whatever the observer does. To change the arguments, yield them bound.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.off or not self.recorder.in_rank or self.recorder.thread.inspecting:
                return original(*args, **kwargs)
            steps = None
            try:
                if bound := next(steps := observer(*args, **kwargs), None):
                    args, kwargs = bound.args, bound.kwargs
            except Exception as error:
                self.turn_off(error)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self._resume(steps, (None, error))
                raise
            self._resume(steps, (result, None))
            return result

        self.patches.replace_function(owner, name, observed)

    def bracket(self, owner: Any, name: str, begin: Callable[..., T | None], end: Callable[[T, bool], None]) -> None:
        """Like `observe`, for functions that run so often that a generator costs too much.

        `begin` is given the call's arguments. Unless it returns None, `end` is given that, and whether the call raised.
        """
        original, recorder = getattr(owner, name), self.recorder

        @functools.wraps(original)
        def bracketed(*args: Any, **kwargs: Any) -> Any:
            token, failed = None, True
            if not (is_compiling() or self.off) and recorder.in_rank and not recorder.thread.inspecting:
                try:
                    token = begin(*args, **kwargs)
                except Exception as error:
                    self.turn_off(error)
            if token is None:
                return original(*args, **kwargs)
            try:
                result, failed = original(*args, **kwargs), False
            finally:
                try:
                    end(token, failed)
                except Exception as error:
                    self.turn_off(error)
            return result

        self.patches.replace_function(owner, name, bracketed)

    def _resume(self, steps: Observation | None, outcome: Outcome) -> None:
        try:
            if steps is not None:
                steps.send(outcome)
        except StopIteration:
            pass
        except Exception as error:
            self.turn_off(error)
