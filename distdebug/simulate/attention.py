"""Attention as CUDA runs it, where that differs from the CPU.

DTensor has sharding rules, and context parallelism has its ring, only for CUDA's fused operators. So a DTensor gets
the memory-efficient one, with a kernel in plain torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distdebug.probes.patches import Patches


def install(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    library.impl("_scaled_dot_product_efficient_attention", _forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", _backward, "CPU")


def on_gpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `scaled_dot_product_attention`, which is `function`, for tensors on a simulated GPU."""
    if isinstance(args[0] if args else kwargs["query"], DTensor):
        return _sharded(*args, **kwargs)
    if torch._C._get_math_sdp_enabled():
        return function(*args, **kwargs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # the program chose among CUDA's kernels
        return function(*args, **kwargs)


def _sharded(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if enable_gqa and key.size(1) != query.size(1):
        key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), 1) for tensor in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.size(-2))
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _scores(query: Any, key: Any, bias: Any, is_causal: bool, scale: float) -> Any:
    scores = query.float() @ key.float().mT * scale
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores if bias is None else scores + bias


def _dropout_factors(weights: Any, probability: float, seed: Any) -> Any:
    if not probability:
        return 1.0
    generator = torch.Generator().manual_seed(int(seed))
    return torch.empty_like(weights).bernoulli_(1 - probability, generator=generator) / (1 - probability)


def _like(result: Any, tensor: Any) -> Any:
    """Give a result the dtype of an input and CUDA's strides, in which the sequence comes before the heads."""
    return result.to(tensor.dtype).transpose(1, 2).contiguous().transpose(1, 2)


@torch.autocast("cpu", enabled=False)
def _forward(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    _compute_logsumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    scores = _scores(query, key, bias, is_causal, query.size(-1) ** -0.5 if scale is None else scale)
    logsumexp = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=0.0)  # a row that is all masked attends to nothing
    weights = (scores - logsumexp.unsqueeze(-1)).exp()
    seed = torch.randint(2**62, ()) if dropout_p else torch.tensor(0)
    output = (weights * _dropout_factors(weights, dropout_p, seed)) @ value.float()
    return _like(output, query), logsumexp, seed, torch.tensor(0)


@torch.autocast("cpu", enabled=False)
def _backward(
    gradient: Any,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    output: Any,
    logsumexp: Any,
    seed: Any,
    _offset: Any,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    scale, gradient = query.size(-1) ** -0.5 if scale is None else scale, gradient.float()
    weights = (_scores(query, key, bias, is_causal, scale) - logsumexp.unsqueeze(-1)).exp()
    factors = _dropout_factors(weights, dropout_p, seed)
    by_score = weights * (gradient @ value.float().mT * factors - (gradient * output).sum(-1, keepdim=True))
    return (
        _like(by_score @ key.float() * scale, query),
        _like(by_score.mT @ query.float() * scale, key),
        _like((weights * factors).mT @ gradient, value),
        by_score.to(bias.dtype) if bias is not None and wanted[3] else None,
    )
