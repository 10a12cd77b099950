"""torchrun's flags. `run` gives each its meaning, or else says which command keeps torchrun itself."""

import os
import re
import socket
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click
import psutil

from distdebug.errors import UsageError
from distdebug.options import MOST_RANKS, Function
from distdebug.recording import nvml
from distdebug.recording.environment import STORE_PORT

_WATCH = "Put `distdebug watch` in front of your torchrun command."
_RECORD = "Keep torchrun, and put `-m distdebug record --out DIR` in front of the script's name."
_ONE_NODE = f"`distdebug run` starts ranks on this machine only. {_RECORD}"
_ITSELF = f"needs torchrun itself. {_WATCH}"

# For each flag that `run` can follow only in part: the values that it can follow, and what to say of the others.
_LIMITED = {
    "nnodes": (r"1(:1)?", f"asks for several nodes, and {_ONE_NODE}"),
    "node-rank": (r"0", f"is for a second node, and {_ONE_NODE}"),
    "rdzv-backend": (r"static|c10d", _ITSELF),
    "max-restarts": (r"0", f"asks for restarts, and `distdebug run` stops at the first failure. {_WATCH}"),
    "event-log-handler": (r"null", _ITSELF),
    "logs-specs": (r"default", _ITSELF),
    "duplicate-stdout-filters": (r"", _ITSELF),
    "duplicate-stderr-filters": (r"", _ITSELF),
    "numa-binding": (r"", _ITSELF),
    "no-python": (r"False", _ITSELF),
    "virtual-local-rank": (r"False", _ITSELF),
    "signals-to-handle": (r"(SIG(TERM|INT|HUP|QUIT),?)*", f"needs torchrun to pass signals on. {_RECORD}"),
    "shutdown-timeout": (r"0", f"needs torchrun to end the ranks. {_RECORD}"),
    "print-completion": (r"", "starts no job: give it to torchrun itself."),
}
_ADDRESSES = ("master-addr", "rdzv-endpoint", "local-addr")
_SWITCHES = ("standalone", "run-path", "no-python", "virtual-local-rank", "use-env")
_SHORT = {"tee": ["-t"], "redirects": ["-r"]}
_TYPES = {"master-port": click.IntRange(0, 65535), "monitor-interval": click.FLOAT}
_HIDDEN = (
    *_LIMITED,
    *_ADDRESSES,
    *("standalone", "run-path", "master-port", "rdzv-id", "role", "log-dir", "redirects", "tee", "local-ranks-filter"),
    *("rdzv-conf", "monitor-interval"),  # these time torchrun's agents, and no rank can tell
    "use-env",  # of torch.distributed.launch, where it asks for what torchrun always does
    "log-line-prefix-template",  # each line has its rank in front anyway
)
_STDOUT_AND_STDERR = 3


def _full_name(word: str) -> str:
    """Read a flag as torchrun's argparse does: with `_` for `-`, or cut short as long as only one flag fits."""
    if word == "fork":  # of --start-method, which torchrun does not use for a script
        return "forkserver"
    name = word.replace("_", "-")
    fitting = [each for each in (*_HIDDEN, "nproc-per-node", "module", "start-method") if each.startswith(name)]
    return fitting[0] if len(fitting) == 1 and len(name) > 1 else name


CONTEXT = {"allow_interspersed_args": False, "token_normalize_func": _full_name}
"""The `context_settings` of a command that runs a script."""


def _nproc(_context: click.Context, _parameter: click.Parameter, value: str) -> int:
    if value in ("auto", "gpu", "cpu"):
        gpus = nvml.visible_count() if value != "cpu" else 0
        if value == "gpu" and not gpus:
            raise click.BadParameter("no GPU was found. Give a number of ranks.")
        return gpus or min(os.cpu_count() or 1, MOST_RANKS)
    if value == "xpu":
        raise UsageError(f"--nproc-per-node=xpu {_ITSELF}")
    try:
        return int(value.removeprefix("="))
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a number of ranks.") from None


nproc_option = click.option(
    "-n",
    "--nproc-per-node",
    "nproc",
    default="2",
    callback=_nproc,
    metavar="N",
    help="Number of ranks, or auto, gpu or cpu as for torchrun. [default: 2]",
)


def other_flags(command: Function) -> Function:
    """Give a command the rest of torchrun's flags. `Torchrun.take` reads their values."""
    for name in _HIDDEN:
        kind: dict[str, Any] = {"is_flag": True} if name in _SWITCHES else {"type": _TYPES.get(name, click.STRING)}
        command = click.option(f"--{name}", *_SHORT.get(name, ()), hidden=True, **kind)(command)
    return command


@dataclass(frozen=True)
class Torchrun:
    """What torchrun's flags ask of a job."""

    env: dict[str, str]
    out: str | None
    quiet: set[int]
    """The ranks whose output is not to be shown in the terminal."""

    @classmethod
    def take(cls, given: dict[str, Any]) -> "Torchrun":
        """Remove the values of `other_flags`, and `out`, from a command's arguments."""
        flags = {name: value for name in _HIDDEN if (value := given.pop(name.replace("-", "_"))) is not None}
        if flags.get("standalone"):  # torchrun then chooses these itself
            flags = {name: value for name, value in flags.items() if not name.startswith(("rdzv-", "master-"))}
        _refuse_what_needs_torchrun(flags)
        variables = {"TORCHELASTIC_RUN_ID": flags.get("rdzv-id"), "ROLE_NAME": flags.get("role")}
        env = {name: str(value) for name, value in (variables | {STORE_PORT: _port(flags)}).items() if value}
        return cls(env, _folder(flags, given.pop("out")), _quiet(flags, given["nproc"]))


def _refuse_what_needs_torchrun(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        typed = f"--{name}" if value is True else f"--{name}={value}"
        if name in _LIMITED and not re.fullmatch(_LIMITED[name][0], str(value)):
            raise UsageError(f"{typed} {_LIMITED[name][1]}")
        if name in _ADDRESSES and not _is_this_machine(_split(value)[0]):
            raise UsageError(f"{typed} is not this machine's name or address, and {_ONE_NODE}")


def _split(endpoint: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[.*\]|[^:]*):(\d{1,5})", endpoint)
    return (match[1].strip("[]"), int(match[2])) if match else (endpoint.strip("[]"), 0)


def _is_this_machine(host: str) -> bool:
    addresses = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    names = ("", "localhost", socket.gethostname().partition(".")[0])
    return host in (*addresses, "0.0.0.0", "::1") or host.startswith("127.") or host.partition(".")[0] in names


def _port(flags: Mapping[str, Any]) -> int:
    """Return the MASTER_PORT that was asked for, or 0. Only the static rendezvous lets the user choose it."""
    if flags.get("rdzv-backend", "static") != "static":
        return 0
    port = _split(flags.get("rdzv-endpoint", ""))[1] or flags.get("master-port", 0)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise UsageError(f"Port {port} is in use or not allowed: choose another, or leave the flag out.") from None
    return port


def _folder(flags: Mapping[str, Any], out: str | None) -> str | None:
    """Return the recording's folder, which holds the logs. As torchrun does, make a new one in `--log-dir`."""
    if "log-dir" not in flags:
        return out
    if out:
        raise UsageError("--log-dir and --out both say where the logs go, which is into the recording: give one.")
    return os.path.join(flags["log-dir"], f"{flags.get('rdzv-id', 'distdebug')}_{uuid.uuid4().hex[:8]}")


def _quiet(flags: Mapping[str, Any], nproc: int) -> set[int]:
    ranks = range(min(nproc, MOST_RANKS))
    redirected, teed = (_streams(name, flags.get(name, "0"), ranks) for name in ("redirects", "tee"))
    hidden = {rank: redirected[rank] & ~teed[rank] for rank in ranks}
    if not set(hidden.values()) <= {0, _STDOUT_AND_STDERR}:
        raise UsageError(f"--redirects cannot hide one of a rank's two streams, which share a log. {_RECORD}")
    if not re.fullmatch(r"(\d{1,9}(, ?\d{1,9})*)?", wanted := flags.get("local-ranks-filter", "")):
        raise UsageError(f"--local-ranks-filter takes ranks such as 0,1, not {wanted!r}.")
    shown = set(map(int, wanted.split(","))) if wanted else ranks
    return {rank for rank in ranks if hidden[rank] or rank not in shown}


def _streams(name: str, value: str, ranks: range) -> dict[int, int]:
    """Read "3" or "0:1,1:2" as each rank's streams, where 1 is stdout and 2 is stderr."""
    if not re.fullmatch(r"[0-3]|\d{1,9}:[0-3](,\d{1,9}:[0-3])*", value := value.removeprefix("=")):
        raise UsageError(f"--{name} takes 0 to 3, or one for each rank such as 0:3,1:0, not {value!r}.")
    if ":" not in value:
        return dict.fromkeys(ranks, int(value))
    return dict.fromkeys(ranks, 0) | {int(rank): int(streams) for rank, streams in re.findall(r"(\d+):(\d)", value)}
