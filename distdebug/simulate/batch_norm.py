"""The operators behind SyncBatchNorm, which torch has only for CUDA."""

from collections.abc import Callable
from typing import Any

import torch


def _others(tensor: Any) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Any, like: Any) -> Any:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _stats(data: Any, eps: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(data.float(), _others(data), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    _data: Any, means: Any, invstds: Any, running_mean: Any, running_var: Any, momentum: float, eps: float, counts: Any
) -> tuple[Any, Any]:
    total = counts.sum()
    shares = (counts / total).view(-1, 1)
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(data: Any, weight: Any, bias: Any, mean: Any, invstd: Any, _eps: float) -> Any:
    result = (data - _per_channel(mean, data)) * _per_channel(invstd if weight is None else invstd * weight, data)
    return (result if bias is None else result + _per_channel(bias, data)).to(data.dtype)


def _reduce_backward(gradient: Any, data: Any, mean: Any, invstd: Any, *_: Any) -> tuple[Any, ...]:
    plain = gradient.float().sum(_others(data))
    centred = (gradient * (data - _per_channel(mean, data))).sum(_others(data))
    return plain, centred, centred * invstd, plain.clone()


def _backward(
    gradient: Any, data: Any, mean: Any, invstd: Any, weight: Any, plain: Any, centred: Any, counts: Any
) -> Any:
    total = counts.sum()
    spread = (data - _per_channel(mean, data)) * _per_channel(invstd**2 * centred / total, data)
    scale = _per_channel(invstd if weight is None else invstd * weight, data)
    return ((gradient - _per_channel(plain / total, data) - spread) * scale).to(data.dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _reduce_backward,
    "batch_norm_backward_elemt": _backward,
}
