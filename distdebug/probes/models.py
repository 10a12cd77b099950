"""The job's models, under the names that the user knows them by."""

import re
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes.frames import variables
from distdebug.recording.events import ROOT_UNIT
from distdebug.recording.sources import SourceFiles

_WRAPPER_ATTRIBUTES = r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_fpw_module|_orig_mod)(\.|$)"
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_READY_TWICE = re.compile(r"Parameter at index (\d+).* has been marked as ready twice")


@dataclass(frozen=True)
class Known:
    name: str
    wrapper: Literal["", "DDP", "FSDP"]
    ddp: "weakref.ref[Any] | None"


class Models:
    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._roots: Any = WeakIdKeyDictionary()
        self._paths: Any = WeakIdKeyDictionary()
        self.ddps: Any = WeakIdKeyDictionary()
        """Every DDP wrapper that was built, called yet or not."""
        self.latest_ddp: weakref.ref[Any] | None = None

    def meet(self, module: Any, frames: list[FrameType]) -> Known:
        """Describe a module that the user's code called."""
        known = self._roots.get(module)
        if known is None or known[0] is not type(module):  # fully_shard changes a module's class
            known = self._roots[module] = (type(module), self._describe(module, frames))
        return known[1]

    def roots(self) -> list[tuple[Any, Known]]:
        return [(module, known) for module, (_, known) in list(self._roots.items())]

    def place_of(self, module: Any) -> tuple[str, str]:
        """The name of the sharded model that a module is in, and its path there."""
        if place := self._paths.get(module):
            return place
        # The largest first, since part of a model may have been called by itself.
        for root, known in sorted(self.roots(), key=lambda pair: -sum(1 for _ in pair[0].modules())):
            self._note_paths(root, known.name)
        return self._paths.get(module) or ("", type(module).__name__)

    def _note_paths(self, root: Any, name: str) -> None:
        for path, module in root.named_modules():
            self._paths.setdefault(module, (name, plain_path(path) or ROOT_UNIT))

    def _describe(self, root: Any, frames: list[FrameType]) -> Known:
        modules = list(root.modules())
        ddp = next((m for m in modules if isinstance(m, DistributedDataParallel)), None)
        sharded = any(map(is_sharded, modules))
        wrapper: Literal["", "DDP", "FSDP"] = "DDP" if ddp is not None else "FSDP" if sharded else ""
        return Known(self.variable(root, frames), wrapper, None if ddp is None else weakref.ref(ddp))

    def variable(self, module: Any, frames: list[FrameType]) -> str:
        for frame in frames:
            if self._files.is_users(frame.f_code.co_filename):
                for name, value in variables(frame).items():
                    if value is module and name != "self":
                        return name
        return type(getattr(module, "module", module)).__name__


def plain_path(path: str) -> str:
    """A module's path as the user wrote it, without the attributes of wrappers."""
    return re.sub(_WRAPPER_ATTRIBUTES, "", path).strip(".")


def is_sharded(module: Any) -> bool:
    fairscale = sys.modules.get("fairscale.nn.data_parallel")
    theirs = (fairscale.FullyShardedDataParallel,) if fairscale else ()
    return isinstance(module, (FSDPModule, FullyShardedDataParallel, *theirs))


def parameters_named_in(message: str, ddp: Any) -> tuple[str, ...]:
    """The names of the parameters that one of DDP's errors gives by index."""
    match = _UNUSED.search(message) or _READY_TWICE.search(message)
    if match is None or ddp is None:
        return ()
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    reduced = [names.get(id(parameter), "?") for parameter in ddp._build_params_for_reducer()[0]]
    return tuple(reduced[index] for index in sorted(map(int, match[1].split())) if index < len(reduced))
