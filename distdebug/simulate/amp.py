"""Runs CUDA's autocast as the CPU's, plus CUDA's float32 operators. GradScaler works without further help."""

from collections.abc import Callable
from typing import Any

import torch

from distdebug.probes.patches import Patches

IN_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "softplus"),
    *("pow", "reciprocal", "rsqrt", "sum", "cumprod", "cumsum", "logsumexp", "softmax", "log_softmax"),
    *("group_norm", "layer_norm", "norm", "renorm", "dist", "pdist", "cosine_similarity"),
}
"""The functions that CUDA's autocast runs in float32 and the CPU's leaves alone. In float16 they can overflow."""


def widened(args: Any) -> list[Any]:
    halves = (torch.float16, torch.bfloat16)
    return [arg.float() if isinstance(arg, torch.Tensor) and arg.dtype in halves else arg for arg in args]


def install(patches: Patches) -> None:
    patches.wrap(torch.autocast, "__init__", _autocast)
    patches.wrap(torch, "is_autocast_enabled", lambda original, device_type="cuda": original(_real(device_type)))
    patches.wrap(torch, "get_autocast_dtype", _dtype)
    patches.replace(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cuda"))


def _real(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _dtype(original: Callable[[str], Any], device_type: str) -> Any:
    if device_type == "cuda" and not torch.is_autocast_enabled("cpu"):
        return torch.float16
    return original(_real(device_type))


def _autocast(
    original: Callable[..., None], self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        dtype = dtype or torch.get_autocast_dtype("cuda")
    original(self, _real(device_type), dtype, *args, **kwargs)
