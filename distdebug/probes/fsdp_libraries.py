"""What differs between FSDP2, FSDP1 and fairscale's FSDP.

A carrier is the object that holds a unit's training state: one with the unit's parameters if it has any.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _flat_param
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from distdebug.probes.models import plain_path


class Shard(NamedTuple):
    name: str
    """Within its unit."""
    full_shape: tuple[int, ...]
    local: Any
    has_gradient: bool
    parameter: Any = None
    """What the module holds while the unit is sharded, if that stands for this parameter alone."""


class Library(ABC):
    name: Literal["FSDP2", "FSDP1", "fairscale"]
    fields: dict[type, str]
    """The carriers' classes, each with the attribute that holds the state."""
    sharding: tuple[type, str, str]
    """A carrier's class, with its methods that gather and that free the full parameters."""

    @abstractmethod
    def module(self, carrier: Any) -> Any:
        """The unit, or None if another carrier speaks for it."""

    @abstractmethod
    def is_unsharded(self, carrier: Any) -> bool: ...

    @abstractmethod
    def shards(self, carrier: Any) -> Iterator[Shard]: ...

    @abstractmethod
    def carriers(self, module: Any) -> list[Any]:
        """Empty unless the module is one of this library's units."""


class FSDP2(Library):
    name = "FSDP2"

    def __init__(self) -> None:
        self.fields = {FSDPParamGroup: "_training_state", FSDPState: "_training_state"}
        self.sharding = (FSDPParamGroup, "wait_for_unshard", "reshard")

    def module(self, carrier: Any) -> Any:
        if isinstance(carrier, FSDPParamGroup):
            return carrier.modules[0]
        return None if self._groups(carrier) else carrier._modules[0]

    def carriers(self, module: Any) -> list[Any]:
        state = module._get_fsdp_state() if isinstance(module, FSDPModule) else None
        return [] if state is None else self._groups(state) or [state]

    def _groups(self, state: Any) -> list[Any]:
        fields = vars(state)  # older releases have one group at most
        return fields.get("_fsdp_param_groups") or list(filter(None, [fields.get("_fsdp_param_group")]))

    def is_unsharded(self, carrier: Any) -> bool:
        return getattr(carrier, "is_unsharded", False)

    def shards(self, carrier: Any) -> Iterator[Shard]:
        paths = {id(part): path for unit in getattr(carrier, "modules", ()) for path, part in unit.named_modules()}
        for each in getattr(carrier, "fsdp_params", ()):
            info, sharded = each._module_info, each.sharded_param
            whole = getattr(each, "_unsharded_param", sharded)
            name = plain_path(f"{paths.get(id(info.module), '')}.{info.param_name}")
            has_gradient = sharded.grad is not None or whole.grad is not None
            yield Shard(name, tuple(sharded.shape), sharded._local_tensor, has_gradient, sharded)


class FSDP1(Library):
    name = "FSDP1"

    def __init__(self) -> None:
        self.fields = {_flat_param.FlatParamHandle: "_training_state", FullyShardedDataParallel: "training_state"}
        self.sharding = (_flat_param.FlatParamHandle, "unshard", "reshard")

    def module(self, carrier: Any) -> Any:
        if isinstance(carrier, FullyShardedDataParallel):
            return None if vars(carrier).get("_handle") else carrier
        return carrier._fully_sharded_module

    def carriers(self, module: Any) -> list[Any]:
        return [vars(module).get("_handle") or module] if isinstance(module, FullyShardedDataParallel) else []

    def is_unsharded(self, carrier: Any) -> bool:
        return not isinstance(carrier, FullyShardedDataParallel) and not carrier.needs_unshard()

    def shards(self, carrier: Any) -> Iterator[Shard]:
        if isinstance(carrier, FullyShardedDataParallel):
            return
        flat = carrier.flat_param
        local, has_gradient = getattr(flat, "_local_shard", flat), _has_gradient(flat)
        for name, shape, part in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
            start, length = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
            yield Shard(plain_path(name), tuple(shape), local.detach()[start : start + length], has_gradient)


class Fairscale(Library):
    name = "fairscale"

    def __init__(self, wrapper: type) -> None:
        self.fields = {wrapper: "training_state"}
        self.sharding = (wrapper, "_rebuild_full_params", "_free_full_params")

    def module(self, carrier: Any) -> Any:
        return carrier

    def carriers(self, module: Any) -> list[Any]:
        return [module] if isinstance(module, self.sharding[0]) else []

    def is_unsharded(self, carrier: Any) -> bool:
        return bool(vars(carrier).get("has_full_params") and carrier.params)

    def shards(self, carrier: Any) -> Iterator[Shard]:
        names = {
            id(p): f"{path}.{key}" for path, part in carrier.named_modules() for key, p in part._parameters.items()
        }
        for each in carrier.params:
            local = getattr(each, "_fp32_shard", each).detach()
            if not hasattr(each, "_param_numels"):
                yield Shard(plain_path(names.get(id(each), "")), tuple(each._orig_size), local, _has_gradient(each))
                continue
            first = carrier.rank * local.numel()
            ends = list(accumulate(each._param_numels, initial=0))
            for (path, _, key), shape, start, end in zip(
                each._param_infos, each._param_shapes, ends, ends[1:], strict=False
            ):
                part = local[max(start - first, 0) : max(end - first, 0)]
                yield Shard(plain_path(f"{path}.{key}"), tuple(shape), part, _has_gradient(each))


def _has_gradient(parameter: Any) -> bool:
    return parameter.grad is not None or getattr(parameter, "_saved_grad_shard", None) is not None
