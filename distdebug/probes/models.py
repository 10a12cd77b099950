"""The job's models, under the names that the user knows them by."""

import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distdebug.probes.frames import is_self, variables
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import Wrapper, plain_path, unwrapped, wrappers_in
from distdebug.recording.events import ROOT_UNIT
from distdebug.recording.sources import SourceFiles


@dataclass(frozen=True)
class Model:
    name: str
    wrapper: Wrapper
    wrapper_module: "weakref.ref[Any]"
    """The DDP or FSDP module that a call goes through, or else the model itself."""


class Models:
    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._roots = WeakIdMap[tuple[type, Model]]()
        self._paths = WeakIdMap[tuple[str, str]]()
        self._full_names = WeakIdMap[str]()
        self.wrapped = WeakIdMap[str]()
        """The modules that DDP has wrapped, called or not, each with the device that it was wrapped on."""

    def register(self, module: Any, frames: list[FrameType]) -> Model:
        """Describe a module that the user's code called."""
        known = self._roots.get(module)
        if known is None or known[0] is not type(module):  # fully_shard changes a module's class
            parallel = sorted((it for it in wrappers_in(module) if it[1].kind), key=lambda it: it[1].kind != "DDP")
            part, wrapper = parallel[0] if parallel else (module, Wrapper())
            known = self._roots[module] = type(module), Model(self.name_of(module, frames), wrapper, weakref.ref(part))
        return known[1]

    def called(self) -> list[tuple[Any, Model]]:
        return [(module, model) for module, (_, model) in list(self._roots.items())]

    def place_of(self, module: Any) -> tuple[str, str]:
        """Return the name of the model that a module is in, and its path there."""
        if place := self._paths.get(module):
            return place
        # The largest first, since part of a model may have been called by itself.
        for root, model in sorted(self.called(), key=lambda pair: -sum(1 for _ in pair[0].modules())):
            for path, part in root.named_modules():
                self._paths.setdefault(part, (model.name, plain_path(path) or ROOT_UNIT))
        return self._paths.get(module) or ("", type(module).__name__)

    def full_name(self, module: Any) -> str:
        """Return a module's model and its path without the wrappers, as `model.layers.0`, or else its class."""
        if name := self._full_names.get(module):
            return name
        for root, model in sorted(self.called(), key=lambda pair: -sum(1 for _ in pair[0].modules())):
            for path, part in (("", root), *unwrapped(root).named_modules()):
                self._full_names.setdefault(part, f"{model.name}.{plain_path(path)}".rstrip("."))
        return self._full_names.setdefault(module, type(module).__name__)

    def name_of(self, module: Any, frames: list[FrameType]) -> str:
        """Return the user's innermost variable that holds a module, or else the name of its class."""
        for frame in filter(self._files.is_users_frame, frames):
            for name, value in variables(frame).items():
                if value is module and not is_self(frame, name, value):
                    return name
        return type(unwrapped(module)).__name__
