"""The user's line that put a tensor on its device, kept on the tensor's storage."""

import sys
from typing import Any, Literal, NamedTuple

import torch

from distdebug.probes.frames import outwards, position
from distdebug.recording.sources import SourceFiles

How = Literal["made", "moved", "loaded"]


class Origin(NamedTuple):
    how: How
    positions: tuple[tuple[str, int, str], ...]
    """The user's innermost frames, outermost first."""


def storage(tensor: Any) -> Any:
    """The storage behind a tensor, through wrappers such as DTensor. None if it has none."""
    with torch._C.DisableTorchFunction():
        while type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        try:
            return torch._C.TensorBase.untyped_storage(tensor._values() if tensor.is_sparse else tensor)
        except RuntimeError:
            return None


def here(how: How, files: SourceFiles) -> Origin:
    users = [frame for frame in outwards(sys._getframe(1)) if files.is_users(frame.f_code.co_filename)]
    return Origin(how, tuple(position(frame) for frame in reversed(users[:3])))


def origin_of(tensor: Any) -> Origin | None:
    return getattr(storage(tensor), "_distdebug_origin", None)


def mark(data: Any, origin: Origin | None) -> None:
    """`data` is a storage."""
    if data is not None and origin is not None:
        data._distdebug_origin = origin
