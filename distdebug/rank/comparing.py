"""A rank's side of `job.compare`: a checksum and a sample of each tensor in a value, and which part of it this is."""

import ctypes
import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import torch

from distdebug.probes.sharding import Axis, axes_in, axes_of, spec_of
from distdebug.probes.tensors import plain, tensor_text, unobserved
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.rank.protocol import Digest
from distdebug.rank.shipping import checksum_of, safe_repr

_FEWEST_SAMPLED = 256
_MOST_ITEMS = 100_000
_DEEPEST = 8
_SCALARS = (int, float, complex, str, bytes, type(None), torch.dtype)


def digests(value: Any, budget: int, models: Iterable[Any] = ()) -> dict[str, Digest]:
    """Return a digest of each value inside this one, by name, with `budget` sampled elements in all.

    `models` say how their parameters are sharded, and so how the gradients and an optimizer's states are.
    """
    axes: dict[int, list[Axis]] = {}
    for model in models:
        _note_model(model, axes)
    named = dict(_leaves(list(value) if isinstance(value, GeneratorType) else value, "", axes))
    if not any(isinstance(leaf, (torch.Tensor, int, float, str)) for leaf in named.values()):
        raise TypeError(f"there are no tensors or numbers in this {type(value).__name__}")
    most = max(budget // len(named), _FEWEST_SAMPLED)
    return {_short(path): _digest(leaf, most, axes.get(id(leaf))) for path, leaf in named.items()}


def _short(path: str) -> str:
    return path[2:-2] if path.count("[") == 1 and path.startswith("['") and path.endswith("']") else path.lstrip(".")


def _note_model(model: Any, axes: dict[int, list[Axis]]) -> None:
    axes |= axes_in(model)
    axes |= {id(it.grad): axes[id(it)] for it in model.parameters() if it.is_leaf and it.grad is not None}


def _leaves(value: Any, path: str, axes: dict[int, list[Axis]], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield everything that is no container, with the expression that reaches it. Nothing is passed over."""
    parts: list[tuple[str, Any]] | None = None
    if isinstance(value, torch.nn.Module):
        _note_model(value, axes)
        model = unwrapped(value)
        parts = [(f".{plain_path(name)}", it) for name, it in (*model.named_parameters(), *model.named_buffers())]
    elif isinstance(value, torch.optim.Optimizer) and isinstance(vars(value).get("optim"), torch.optim.Optimizer):
        # ZeRO keeps a part of the state on each rank, and its `state_dict` raises until that has been gathered.
        settings = torch.optim.Optimizer.state_dict(value)["param_groups"]
        parts = [("['state']", Digest("state", skipped="sharded")), ("['param_groups']", settings)]
    elif isinstance(value, torch.optim.Optimizer):
        # After a load, a ZeRO optimizer in a library's wrapper has None for the parameters of other ranks.
        for parameter, state in [each for each in list(value.state.items()) if each[1]]:
            alike = (it for it in state.values() if isinstance(it, torch.Tensor) and it.shape == parameter.shape)
            axes |= dict.fromkeys(map(id, alike), axes.get(id(parameter), []))
        parts = [(f"[{key!r}]", item) for key, item in value.state_dict().items()]
    elif isinstance(value, Mapping):
        parts = [(f"[{safe_repr(key, 200)}]", item) for key, item in list(value.items())]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{index}]", item) for index, item in enumerate(value[: _MOST_ITEMS + 1])]
    elif dataclasses.is_dataclass(value) and not isinstance(value, (type, Digest)):
        parts = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc":
        value = torch.tensor(value.copy())
    if parts is None or depth == _DEEPEST:
        yield path, value
        return
    for step, part in parts[:_MOST_ITEMS]:
        yield from _leaves(part, path + step, axes, depth + 1)
    if len(parts) > _MOST_ITEMS:
        yield f"{path}[{_MOST_ITEMS}:]", value


def _digest(leaf: Any, most: int, axes: list[Axis] | None) -> Digest:
    if isinstance(leaf, Digest):
        return leaf
    if isinstance(leaf, _SCALARS):
        return Digest(safe_repr(leaf, 60), zlib.crc32(repr(leaf).encode()))
    if not isinstance(leaf, torch.Tensor) or leaf.is_nested or torch.nn.parameter.is_lazy(leaf):
        return Digest(type(leaf).__name__, skipped="unreadable")
    own = axes_of(leaf)
    if any(axis.kind == "partial" for axis in own):
        return Digest(tensor_text(leaf), skipped="partial")
    part = _part(leaf, axes or own)
    with unobserved():
        local = plain(leaf.to_dense() if leaf.is_sparse else leaf)
        if local is None:
            is_empty = not getattr(leaf, "_local_tensor", leaf).numel()
            return Digest(tensor_text(leaf), part=part, skipped="" if is_empty else "unreadable")
        local = local.detach().cpu()
        flat = (torch.view_as_real(local) if local.is_complex() else local).flatten()
        stride = -(-len(flat) // most)
        sample = flat[::stride].double().contiguous()
        data = ctypes.string_at(sample.data_ptr(), sample.nbytes)
        return Digest(tensor_text(leaf), checksum_of(flat), data, whole=stride == 1, part=part)


def _part(tensor: Any, axes: list[Axis]) -> tuple[int, ...]:
    """Return what the ranks that hold the same shard of a tensor have in common. Empty if it is not sharded."""
    if (spec := spec_of(tensor)) is not None:
        places = zip(spec.mesh.get_coordinate() or (), spec.placements, strict=False)
        return tuple(at for at, placement in places if not placement.is_replicate())
    shards = [axis for axis in axes if axis.kind == "shard" and axis.group.size() > 1]
    # A flat shard may mix in parts of a tensor-parallel model, so only FSDP's own replicas are known to share it.
    copies = [member for axis in axes if axis.kind == "replicate" and axis.by == "FSDP" for member in axis.members]
    return tuple(copies or [torch.distributed.get_rank()]) if shards else ()
