"""FSDP2, which is `fully_shard`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

from distdebug.probes import wrappers
from distdebug.probes.c10d.callers import FindUnit
from distdebug.probes.libraries.fsdp import FsdpProbe, Shard


def _managed(unit: Any) -> Iterator[wrappers.Managed]:
    state = unit._get_fsdp_state()
    for each in (each for group in _parameter_groups(state) for each in group.fsdp_params) if state else ():
        sharded, copied = (getattr(each.mesh_info, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
        gathered = getattr(each, "_unsharded_param", each.sharded_param)
        yield wrappers.Managed([each.sharded_param, gathered], sharded, copied)


_WRAPPER = wrappers.Wrapper("FSDP", moves_tensors=True, managed=_managed)
wrappers.register("torch", "FSDPModule", _WRAPPER)


class Fsdp2(FsdpProbe):
    name = "FSDP2"
    module = "torch.distributed.fsdp"
    unit_frames: ClassVar[dict[str, FindUnit]] = {
        r"_fsdp_param_group\.py:(unshard|post_backward)$": lambda names: names["self"].modules[0]
    }

    def install(self) -> None:
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
        from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

        states = {FSDPParamGroup: "_training_state", FSDPState: "_training_state"}
        self.watch(states, FSDPParamGroup, gather="wait_for_unshard", free="reshard")

    def refusal_in(self, message: str) -> tuple[tuple[str, ...], str] | None:
        states = re.findall(r"ShardedState\.(\w+)", message) if message.startswith("Expects to be in one of") else []
        return (tuple(states[:-1]), states[-1]) if states else None

    def handles(self, module: Any) -> list[Any]:
        state = module._get_fsdp_state() if wrappers.wrapper_of(module) is _WRAPPER else None
        return [] if state is None else _parameter_groups(state) or [state]

    def module_of(self, handle: Any) -> Any:
        if hasattr(handle, "fsdp_params"):
            return handle.modules[0]
        return None if _parameter_groups(handle) else handle._modules[0]

    def is_unsharded(self, handle: Any) -> bool:
        return getattr(handle, "is_unsharded", False)

    def shards_of(self, handle: Any) -> Iterator[Shard]:
        paths = {id(part): path for unit in getattr(handle, "modules", ()) for path, part in unit.named_modules()}
        for each in getattr(handle, "fsdp_params", ()):
            info, sharded = each._module_info, each.sharded_param
            whole = getattr(each, "_unsharded_param", sharded)
            name = wrappers.plain_path(f"{paths.get(id(info.module), '')}.{info.param_name}")
            has_gradient = sharded.grad is not None or whole.grad is not None
            yield Shard(name, tuple(sharded.shape), sharded._local_tensor, has_gradient, sharded)

    def reset(self, unit: Any) -> None:
        if hasattr(unit, "reset_iter_state") and unit._get_fsdp_state()._is_root:
            with suppress(RuntimeError):
                unit.reset_iter_state()


def _parameter_groups(state: Any) -> list[Any]:
    fields = vars(state)  # older releases have one group at most
    return fields.get("_fsdp_param_groups") or list(filter(None, [fields.get("_fsdp_param_group")]))
