"""Checks what the user asked for, before anything starts."""

import ast
import inspect
import os
import re
import sys
import textwrap
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from distdebug.errors import UsageError
from distdebug.launcher import nvml, recipes
from distdebug.launcher.machine import torch_can_simulate
from distdebug.rank import protocol as p
from distdebug.rank import shipping
from distdebug.recording.environment import configured
from distdebug.recording.events import Configured
from distdebug.settings import how_often, seconds
from distdebug.text.words import count

MOST_RANKS = 64
_BACKENDS = ("gloo", "nccl", "cpu:gloo,cuda:nccl")
_PAUSE_KINDS = ("fsdp", "placement", "collective")
_START_METHODS = ("forkserver", "spawn")


@dataclass(frozen=True)
class Options:
    nproc: int
    env: dict[str, str]
    backend: str | None
    hang_timeout: float | None
    start_method: str
    simulated_gpus: int
    gpu_memory: int | None
    pause_on: frozenset[str]
    silent_checks: str

    def recorded(self) -> Configured:
        names = ("backend", "hang_timeout", "start_method", "silent_checks")
        options = {name: getattr(self, name) for name in names} | {"simulate_gpu_memory": self.gpu_memory}
        return configured(options, self.env)

    def environment(self) -> dict[str, str]:
        """What all ranks share: ours, then torchrun's variables, then the user's."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **({"OMP_NUM_THREADS": "1"} if self.nproc > 1 else {}),
        }
        ours = {
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.nproc)),
            **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "PYTHONUNBUFFERED": "1",
        }
        if "inline" in os.environ.get("MPLBACKEND", ""):  # the notebook's backend needs a kernel
            ours["MPLBACKEND"] = "Agg"
        inherited = {k: v for k, v in os.environ.items() if not (self.simulated_gpus and k == "CUDA_VISIBLE_DEVICES")}
        return {**defaults, **inherited, **ours, **self.env}


def options(
    nproc: Any,
    *,
    env: Any = None,
    backend: Any = None,
    hang_timeout: Any = None,
    start_method: Any = None,
    simulate_gpus: Any = None,
    simulate_gpu_memory: Any = None,
    pause_on: Any = None,
    silent_checks: Any = None,
) -> Options:
    if not _is_whole(nproc) or not 1 <= nproc <= MOST_RANKS:
        raise UsageError(f"nproc must be a whole number from 1 to {MOST_RANKS}, not {nproc!r}.")
    if backend is not None and backend not in _BACKENDS:
        raise UsageError(f"backend must be one of {', '.join(map(repr, _BACKENDS))}, not {backend!r}.")
    simulated = _simulated_gpus(simulate_gpus, simulate_gpu_memory)
    if backend and "nccl" in backend and (gpus := simulated or nvml.visible_count()) < nproc:
        raise UsageError(
            f"NCCL needs a GPU for each of {nproc} ranks and there are {gpus}: use gloo, or simulate_gpus."
        )
    if start_method is not None and start_method not in _START_METHODS:
        raise UsageError(f"start_method must be 'forkserver' or 'spawn', not {start_method!r}.")
    timeout = seconds("hang_timeout", hang_timeout, zero=False)
    memory, pauses = _bytes(simulate_gpu_memory), pause_kinds(pause_on)
    method = start_method or "forkserver"
    return Options(
        int(nproc), _variables(env), backend, timeout, method, simulated, memory, pauses, how_often(silent_checks)
    )


def _simulated_gpus(count: Any, memory: Any) -> int:
    if count is None:
        if memory is not None:
            raise UsageError("simulate_gpu_memory needs simulate_gpus too.")
        return 0
    if not _is_whole(count) or not 1 <= count <= MOST_RANKS:
        raise UsageError(f"simulate_gpus must be a whole number from 1 to {MOST_RANKS}, not {count!r}.")
    if not torch_can_simulate():
        raise UsageError(f"Simulated GPUs need torch 2.13 or later, and this is {metadata.version('torch')}.")
    return int(count)


def _bytes(size: Any) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(size), re.IGNORECASE)
    power = " KMGT".index((match[2] or " ").upper()) if match else 0
    nbytes = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if nbytes < 1:
        raise UsageError(f"simulate_gpu_memory must be a number of bytes or a size such as '16MiB', not {size!r}.")
    return nbytes


def pause_kinds(pause_on: Any) -> frozenset[str]:
    kinds = pause_on if isinstance(pause_on, (list, tuple, set)) else [] if pause_on is None else [pause_on]
    for kind in kinds:
        if kind not in _PAUSE_KINDS:
            raise UsageError(f"pause_on must be {' or '.join(map(repr, _PAUSE_KINDS))}, not {kind!r}.")
    return frozenset(kinds)


def positive(name: str, value: Any) -> int:
    if not _is_whole(value) or value < 1:
        raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _variables(env: Any) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise UsageError(f"env must map names to values, not be a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise UsageError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, (str, int, float, os.PathLike)) or "\0" in str(value):
            raise UsageError(f"env[{name!r}] must be text or a number, not {value!r}.")
    return {name: str(value) for name, value in (env or {}).items()}


def chosen_ranks(ranks: Any, nproc: int) -> tuple[int, ...]:
    if ranks is None:
        return tuple(range(nproc))
    chosen = []
    for rank in ranks if isinstance(ranks, Iterable) and not isinstance(ranks, str) else [ranks]:
        if not _is_whole(rank) or not 0 <= rank < nproc:
            raise UsageError(f"There is no rank {rank!r}: the job has {count(nproc, 'rank')}, numbered from 0.")
        chosen.append(int(rank))
    if not chosen:
        raise UsageError("Choose at least one rank.")
    return tuple(sorted(set(chosen)))


def target_of(target: Any, args: Any, kwargs: Any) -> tuple[p.Target, str]:
    """What to run, and what to call it."""
    if not isinstance(args, (list, tuple)):
        raise UsageError(f"args must be a list or a tuple, such as args=({args!r},).")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    if isinstance(target, (str, os.PathLike)):
        path = os.path.expanduser(os.fspath(target))
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            raise UsageError(f"There is no script to read at {os.path.abspath(path)}.")
        if kwargs:
            raise UsageError("A script takes its arguments in args=, not in kwargs=.")
        return p.Script(path, tuple(map(str, args))), path
    if not callable(target):
        raise UsageError(f"The target must be a function or a script's path, not {type(target).__name__!r}.")
    name = getattr(target, "__name__", type(target).__name__)
    _check_call(name, target, args, kwargs or {})
    parts = {f"args[{index}]": value for index, value in enumerate(args)}
    parts |= {f"kwargs[{key!r}]": value for key, value in (kwargs or {}).items()}
    call = pack((target, tuple(args), dict(kwargs or {})), {**parts, **_globals_of(target), f"`{name}`": target})
    return p.Function(call, recipes.of_call(target, args, kwargs or {})), f"{name}()"


def _check_call(name: str, target: Any, args: Any, kwargs: Any) -> None:
    try:
        inspect.signature(target, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        advice = "it gets only args= and kwargs=, and finds its rank with dist.get_rank()"
        raise UsageError(f"Cannot call {name}() ({error}): {advice}.") from None
    except ValueError:  # some built-ins have no signature
        pass


def module_target(name: str, args: Iterable[str]) -> p.Script:
    package = name.partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise UsageError(f"There is no module named {name!r}.")
    return p.Script(name, tuple(args), is_module=True)


def _globals_of(function: Any) -> dict[str, Any]:
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    known = getattr(function, "__globals__", {})
    return {f"the global `{name}`": known[name] for name in names if name in known}


def pack(value: Any, parts: Mapping[str, Any]) -> p.Shipment:
    """`parts` are the suspects, by name, should `value` not pickle."""
    try:
        return shipping.pack(value)
    except Exception as error:
        culprit = next((name for name, part in parts.items() if not _packs(part)), "the value")
        raise UsageError(f"Cannot send {culprit} to the ranks ({error}): make it on the ranks instead.") from None


def _packs(value: Any) -> bool:
    try:
        shipping.pack(value)
    except Exception:
        return False
    return True


def checked_code(source: Any, mode: str) -> str:
    if not isinstance(source, str):
        raise UsageError(f"Give the code as a string, not as {type(source).__name__!r}.")
    source = source.strip() if mode == "eval" else textwrap.dedent(source) if _is_indented(source) else source
    try:
        ast.parse(source, mode=mode)
    except (SyntaxError, ValueError) as error:
        what = "an expression" if mode == "eval" else "valid Python"
        line = f" on line {error.lineno}: {(error.text or '').strip()}" if isinstance(error, SyntaxError) else ""
        raise UsageError(f"That is not {what} ({getattr(error, 'msg', error)}){line}") from None
    return source


def _is_indented(source: str) -> bool:
    return source.lstrip("\r\n")[:1].isspace()
