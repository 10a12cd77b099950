"""A rank's side of `job.compare`: a checksum and a sample of each tensor in a value."""

import ctypes
from types import GeneratorType
from typing import Any

import torch

from distdebug.probes import inventory
from distdebug.probes.tensors import plain, tensor_text, unobserved
from distdebug.probes.wrappers import plain_path, sharded_parameters, unwrapped
from distdebug.rank.protocol import Digest
from distdebug.rank.shipping import checksum_of, safe_repr

_FEWEST_SAMPLED = 256
_MOST_ITEMS = 100_000


def digests(value: Any, budget: int) -> dict[str, Digest]:
    """Return a digest of each tensor and number in a value, by name, with `budget` sampled elements in all."""
    sharded: set[int] = set()
    if isinstance(value, torch.nn.Module):
        sharded = set(map(id, sharded_parameters(value)))
        model = unwrapped(value)
        named = {plain_path(path): tensor for path, tensor in (*model.named_parameters(), *model.named_buffers())}
    else:
        value = value.state_dict() if isinstance(value, torch.optim.Optimizer) else value
        value = list(value) if isinstance(value, GeneratorType) else value
        leaves = inventory.leaves(value, "", (torch.Tensor, int, float, str), most=_MOST_ITEMS)
        named = {path[2:-2] if path.count("[") == 1 and path[1] == "'" else path: leaf for path, leaf in leaves}
    if not named:
        raise TypeError(f"there are no tensors or numbers in this {type(value).__name__}")
    most = max(budget // len(named), _FEWEST_SAMPLED)
    return {name: _digest(leaf, most, id(leaf) in sharded) for name, leaf in named.items()}


def _digest(leaf: Any, most: int, sharded: bool) -> Digest:
    if not isinstance(leaf, torch.Tensor):
        return Digest(safe_repr(leaf, 60))
    sharded |= any(not placement.is_replicate() for placement in getattr(leaf, "placements", ()))
    with unobserved():
        local = plain(leaf.to_dense() if leaf.is_sparse else leaf)
        if local is None or sharded:
            return Digest("" if leaf.is_nested else tensor_text(leaf), sharded=sharded)
        local = local.detach().cpu()
        flat = (torch.view_as_real(local) if local.is_complex() else local).flatten()
        stride = -(-len(flat) // most)
        sample = flat[::stride].double().contiguous()
        data = ctypes.string_at(sample.data_ptr(), sample.nbytes)
        return Digest(tensor_text(leaf), checksum_of(flat), data, whole=stride == 1)
