"""Puts together what the ranks hold parts of: parameters, batches and random draws."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def joined(parts: Sequence[Any], shape: Sequence[int], blocks: int = 1) -> Any:
    """Concatenate tensors along the one dimension in which they are short of `shape`. None if they do not add up.

    With `blocks`, each part holds a slice of that many fused matrices, such as attention's query, key and value.
    """
    if any(part.dim() != len(shape) for part in parts):
        return None
    short = {dim for part in parts for dim, size in enumerate(shape) if part.shape[dim] != size}
    if len(short) != 1:
        return None
    (dim,) = short
    if sum(part.shape[dim] for part in parts) != shape[dim] or any(part.shape[dim] % blocks for part in parts):
        return None
    return torch.cat([part.tensor_split(blocks, dim)[block] for block in range(blocks) for part in parts], dim)


def concatenated(batches: Sequence[Any]) -> Any:
    """Make one batch of several that are collated already."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(batches))
    if isinstance(first, Mapping):
        merged: Any = copy.copy(first)
        merged.update({key: concatenated([batch[key] for batch in batches]) for key in first})
        return merged
    if not isinstance(first, (list, tuple)):
        return first
    if not any(isinstance(item, (torch.Tensor, Mapping, list, tuple)) for item in first):
        return [item for batch in batches for item in batch]  # one value for each sample
    fields = [concatenated(field) for field in zip(*batches, strict=True)]
    return getattr(first, "_make", type(first))(fields)
