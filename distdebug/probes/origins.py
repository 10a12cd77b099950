"""The user's line that put a tensor on its device, kept on the tensor's storage."""

import sys
from types import CodeType
from typing import Any, NamedTuple

import torch

from distdebug.probes.frames import outwards, position
from distdebug.recording.events import How as How
from distdebug.recording.events import Via
from distdebug.recording.sources import Position, SourceFiles


class Origin(NamedTuple):
    how: How
    positions: tuple[Position, ...]
    """The user's innermost frames, outermost first."""
    via: Via = ""
    source: "Origin | None" = None
    """Set for a tensor that was only computed from the one which those frames placed."""


def storage(tensor: Any) -> Any:
    """Return the storage behind a tensor, through wrappers such as DTensor. None if it has none."""
    with torch._C.DisableTorchFunction():
        while type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        try:
            return torch._C.TensorBase.untyped_storage(tensor._values() if tensor.is_sparse else tensor)
        except RuntimeError:
            return None


def here(how: How, files: SourceFiles) -> Origin:
    frames = list(outwards(sys._getframe(1)))
    if how == "loaded" and any(_is_unpickling(frame.f_code) for frame in frames):
        how = "unpickled"
    users = list(filter(files.is_users_frame, frames))
    return Origin(how, tuple(position(frame) for frame in reversed(users[:3])))


def _is_unpickling(code: CodeType) -> bool:
    return code.co_name == "_tensor_to_object" and code.co_filename.endswith("distributed_c10d.py")


def origin_of(tensor: Any) -> Origin | None:
    return getattr(storage(tensor), "_distdebug_origin", None)


def computed_from(tensor: Any) -> Origin | None:
    """Return the origin of a result that is on its device because an operand is."""
    origin = origin_of(tensor)
    return origin if origin is None or origin.source else Origin(origin.how, origin.positions, origin.via, origin)


def mark(data: Any, origin: Origin | None) -> None:
    """Note an origin on a storage."""
    if data is not None and origin is not None:
        data._distdebug_origin = origin
