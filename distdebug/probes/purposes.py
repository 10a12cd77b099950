"""What the frames of a collective's call say about it: its purpose, its FSDP unit, and the key of its loop."""

import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from distdebug.probes.frames import variables
from distdebug.recording.purposes import DDP_GRADIENTS, purpose_of
from distdebug.recording.sources import OWN_CODE, SourceFiles
from distdebug.text.syntax import loop_key
from distdebug.text.words import printable, shorten

_DISPATCH = ("torch/_ops.py", "torch/_compile.py", "_dynamo/eval_frame.py")  # on the way through a dispatch mode

# For each FSDP library, the frames that know the unit, and how to get its module from their variables.
_UNITS: dict[str, Callable[[dict[str, Any]], Any]] = {
    r"_fsdp_param_group\.py:(unshard|post_backward)$": lambda names: names["self"].modules[0],
    r"_flat_param\.py:_all_gather_flat_param": lambda names: names["self"]._fully_sharded_module,
    r"fsdp/_runtime_utils\.py:_reduce_grad": lambda names: names["handle"]._fully_sharded_module,
    r"fairscale/.*:(_rebuild_full_params|_post_backward_hook|_wait_for_post_backward)$": lambda names: names["self"],
}


@dataclass(frozen=True)
class Origin:
    """What is the same for every op issued from one site. Depths index its frames, innermost first."""

    purpose: str = ""
    unit_at: tuple[int, Callable[[dict[str, Any]], Any]] | None = None
    key_at: tuple[int, str] | None = None
    ddp_at: int | None = None

    def unit(self, frames: list[FrameType]) -> Any:
        """The module of the FSDP unit that the op serves."""
        if self.unit_at is None:
            return None
        depth, module_of = self.unit_at
        try:
            return module_of(variables(frames[depth]))
        except (KeyError, AttributeError):  # another version's internals
            return None

    def key(self, frames: list[FrameType]) -> str:
        if self.key_at is None:
            return ""
        depth, name = self.key_at
        value = variables(frames[depth]).get(name)
        return printable(f"{name}={shorten(value, 60)!r}") if type(value) is str else ""


def origin_of(frames: list[FrameType], files: SourceFiles) -> Origin:
    names = [frame.f_code.co_filename for frame in frames]
    users = [depth for depth, filename in enumerate(names) if files.is_users(filename)]
    library = {
        depth: f"{names[depth]}:{frames[depth].f_code.co_name}"
        for depth in range(users[0] if users else len(frames))
        if not names[depth].startswith(OWN_CODE) and not names[depth].endswith(_DISPATCH)
    }

    def depth_of(pattern: str) -> int | None:
        return next((depth for depth, place in library.items() if re.search(pattern, place)), None)

    purpose = purpose_of(list(library.values()))
    if purpose == DDP_GRADIENTS:
        return Origin(purpose)
    for pattern, module_of in _UNITS.items():
        if (depth := depth_of(pattern)) is not None:
            return Origin(purpose, unit_at=(depth, module_of))
    if purpose and "_object" not in purpose:
        return Origin(purpose, ddp_at=depth_of(r"nn/parallel/distributed\.py:__init__"))
    return Origin(purpose, key_at=_find_key(frames, users[:2]))


def _find_key(frames: list[FrameType], depths: list[int]) -> tuple[int, str] | None:
    for depth in depths:
        source = "".join(linecache.getlines(frames[depth].f_code.co_filename))
        if name := loop_key(source, frames[depth].f_lineno):
            return depth, name
    return None
