"""The options of a job, each declared once, and the checks of other arguments that users give.

The keywords of `launch` and `start`, the flags of the commands and of `%distdebug start`, what the ranks are sent and
what a recording keeps all come from the fields of `Options`. Ranks import this module, so it has to stay light.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from distdebug.errors import UsageError
from distdebug.text.words import count

MOST_RANKS = 64
PAUSE_KINDS = ("fsdp", "placement", "collective")
_MB = 10**6
AnyPath = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])


def positive(name: str, value: Any, most: int | None = None) -> int:
    if not _is_whole(value) or not 1 <= value <= (most or math.inf):
        raise UsageError(f"{name} must be a whole number from 1 {f'to {most}' if most else 'up'}, not {value!r}.")
    return int(value)


def seconds(name: str, value: Any, *, zero: bool = False) -> float | None:
    """Check a time limit, and return None if there is none."""
    if value is None or value == math.inf:
        return None
    if not isinstance(value, Real) or not (float(value) > 0 or (zero and value == 0)):
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def one_rank(rank: Any, nproc: int) -> int:
    if not _is_whole(rank) or not 0 <= rank < nproc:
        raise UsageError(f"There is no rank {rank!r}: the job has {count(nproc, 'rank')}, numbered from 0.")
    return int(rank)


def some_ranks(ranks: Any, nproc: int) -> tuple[int, ...]:
    """Check a `ranks` argument, which is one rank, several, or None for all."""
    if ranks is None:
        return tuple(range(nproc))
    given = ranks if isinstance(ranks, Iterable) and not isinstance(ranks, str) else [ranks]
    if not (chosen := {one_rank(rank, nproc) for rank in given}):
        raise UsageError("Choose at least one rank.")
    return tuple(sorted(chosen))


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return str(value)


def _pause_kinds(name: str, value: Any) -> frozenset[str]:
    kinds = value if isinstance(value, (list, tuple, set)) else [value]
    if bad := [kind for kind in kinds if kind not in PAUSE_KINDS and not is_line(kind)]:
        choices = ", ".join(map(repr, PAUSE_KINDS))
        raise UsageError(f"{name} must be {choices} or a line such as 'train.py:42', not {bad[0]!r}.")
    return frozenset(map(str, kinds))


def is_line(value: Any) -> bool:
    """Whether a value names a line of code: by its number, after a file's or a cell's name and a colon or alone."""
    return (isinstance(value, str) or _is_whole(value)) and bool(re.fullmatch(r"(.+:)?[0-9]{1,9}", str(value)))


def _size(name: str, value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(value), re.IGNORECASE)
    power = " KMGT".index((match[2] or " ").upper()) if match else 0
    nbytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if nbytes < 1:
        raise UsageError(f"{name} must be a number of bytes or a size such as '16MiB', not {value!r}.")
    return nbytes


def _limit(name: str, value: Any) -> float:
    if value in ("unlimited", math.inf):
        return math.inf
    with suppress(UsageError):
        if (nbytes := _size(name, value)) >= _MB:
            return nbytes
    raise UsageError(f"{name} must be 'unlimited' or a size from 1MB up, such as '256MB', not {value!r}.")


def _variables(name: str, env: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(env, Mapping):
        raise UsageError(f"{name} must map names to values, not be a {type(env).__name__}.")
    for key, value in env.items():
        if not isinstance(key, str) or not key or "=" in key or "\0" in key:
            raise UsageError(f"{key!r} cannot be the name of an environment variable.")
        if not isinstance(value, (str, int, float, os.PathLike)) or "\0" in str(value):
            raise UsageError(f"{name}[{key!r}] must be text or a number, not {value!r}.")
    return tuple((key, str(value)) for key, value in env.items())


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise UsageError(f"{name} must be a folder's path, not {value!r}.")
    return os.fspath(value)


def _paths(name: str, value: Any) -> str:
    given = value if isinstance(value, (list, tuple)) else [value]
    paths = [path for each in given for path in _folder(name, each).split(os.pathsep) if path]
    paths = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    if absent := [path for path in paths if not os.path.exists(path)]:
        raise UsageError(f"{name} must name folders or files, and there is no {absent[0]}.")
    return os.pathsep.join(paths)


@dataclass(frozen=True)
class Option:
    accepts: Any
    """The type that users may pass, besides None for the default."""
    check: Callable[[str, Any], Any] | tuple[str, ...]
    """The allowed words, or a function from the option's name and the user's value to the value to use."""
    help: str
    metavar: str = ""
    """What help calls the value of the option's flag. Without one, there is no flag."""
    for_scripts: bool = True
    """False keeps the flag out of `distdebug run`."""
    for_commands: bool = True
    """False keeps the option out of `watch`, where the user's command decides it."""
    recorded: bool = True
    """Recordings keep the value, and a repro notebook passes it again."""

    @property
    def flag_type(self) -> type:
        return self.accepts if self.accepts in (int, float) else str


def _option(default: Any, *declaration: Any, **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(*declaration, **details)})


@dataclass(frozen=True)
class Options:
    """The options of one job, checked and with the defaults filled in. Make them with `Options.of`."""

    nproc: int
    env: tuple[tuple[str, str], ...] = _option(
        (), Mapping[str, Any], _variables, "Extra environment variables for the ranks.", recorded=False
    )
    backend: str | None = _option(
        None,
        str,
        ("gloo", "nccl", "cpu:gloo,cuda:nccl"),
        "The backend of the group that functions and cells find ready. By default NCCL if each rank has a GPU. "
        "With nccl, ranks share GPUs if there are too few, also in a script.",
        "NAME",
        for_commands=False,
    )
    simulate_gpus: int = _option(
        0,
        int,
        lambda name, value: positive(name, value, MOST_RANKS),
        "Run CUDA and NCCL code on this many simulated GPUs, with real values on the CPU.",
        "N",
        recorded=False,  # the manifest has it
    )
    simulate_gpu_memory: int | None = _option(
        None, int | str, _size, "The capacity of each simulated GPU, such as 16MiB. By default, no limit.", "SIZE"
    )
    pause_on: frozenset[str] = _option(
        frozenset(),
        str | int | Sequence[str | int],
        _pause_kinds,
        'Where to pause: "fsdp", "placement", "collective", or a line such as "train.py:42". '
        "`job.step()` goes from one pause to the next.",
        "KIND",
        for_scripts=False,
        recorded=False,
    )
    hang_timeout: float | None = _option(
        None,
        float,
        seconds,
        "Seconds that ranks may wait for a silent peer, or all stand still, before the job counts as hung. "
        "Under NCCL the default is the group's own timeout.",
        "SECONDS",
    )
    start_method: str = _option(
        "forkserver",
        str,
        ("forkserver", "spawn"),
        "forkserver is fast; spawn gives each rank a new Python.",
        "METHOD",
        for_commands=False,
    )
    silent_checks: str = _option(
        "sampled", str, ("sampled", "off", "every-step"), "How often to look for drift, NaN and the like.", "HOW"
    )
    libraries: str = _option(
        "",
        AnyPath | Sequence[AnyPath],
        _paths,
        "Folders or files that hold a library, such as a vendored framework, so that findings point at your call into "
        f"it. In one string, separate them with '{os.pathsep}'.",
        "PATHS",
        recorded=False,
    )
    recording_limit: float | None = _option(
        None,
        int | str,
        _limit,
        "The most disk that each rank's events take, such as 256MB, or unlimited. A longer run keeps its start, its "
        "end and its counts. By default 64MB, falling to 16MB for 8 ranks or more.",
        "SIZE",
        recorded=False,
    )
    out: str | None = _option(
        None, AnyPath, _folder, "An empty folder for the recording, if not in distdebug-runs/.", "DIR", recorded=False
    )

    @property
    def bytes_for_each_rank(self) -> float:
        """The `recording_limit`. More ranks get less by default, so that a report takes about as long."""
        return self.recording_limit or min(max(128 * _MB / self.nproc, 16 * _MB), 64 * _MB)

    @classmethod
    def of(cls, nproc: Any, **given: Any) -> "Options":
        nproc = positive("nproc", nproc, MOST_RANKS)
        options = cls(nproc, **{name: checked(name, value) for name, value in given.items()})
        if options.simulate_gpu_memory and not options.simulate_gpus:
            raise UsageError("simulate_gpu_memory needs simulate_gpus too.")
        return options


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options) if each.metadata}
FLAGS = {name: "--" + name.replace("_", "-") for name, option in OPTIONS.items() if option.metavar}
COMMAND_OPTIONS = {name: option for name, option in OPTIONS.items() if option.for_commands}
RECORDED = [name for name, option in OPTIONS.items() if option.recorded]


def checked(name: str, value: Any) -> Any:
    """Check the user's value for one option, and return the value to use. None gives the default."""
    if value is None:
        return getattr(Options, name)
    check = OPTIONS[name].check
    return check(name, value) if callable(check) else _one_of(name, value, check)


def takes_options(function: Function, options: Mapping[str, Option] = OPTIONS) -> Function:
    """Turn a function's `**options` into the options by name: in its signature, its docstring and what it accepts."""
    own = inspect.signature(function)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option.accepts | None)
        for name, option in options.items()
    ]
    signature = own.replace(parameters=[*list(own.parameters.values())[:-1], *keywords])

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if unknown := [name for name in kwargs if name not in signature.parameters]:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}")
        return function(*args, **kwargs)

    described = (f"    {name}: {option.help}" for name, option in options.items())
    vars(call)["__signature__"] = signature
    call.__doc__ = "\n".join([f"{inspect.getdoc(function)}\n\nArgs:", *described])
    return cast(Function, call)


def takes_command_options(function: Function) -> Function:
    return takes_options(function, COMMAND_OPTIONS)
