"""fairscale's `FullyShardedDataParallel`."""

import sys
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, ClassVar

from distdebug.probes.c10d.callers import FindUnit
from distdebug.probes.libraries.fsdp import FsdpProbe, Shard, has_gradient
from distdebug.probes.wrappers import Managed, Wrapper, plain_path, register

_WRAPPER = Wrapper(
    "FSDP",
    hidden="_fsdp_wrapped_module",
    moves_tensors=True,
    managed=lambda unit: [Managed(unit.params, sharded=unit.process_group, is_flat=True)],
)
register("fairscale", "FullyShardedDataParallel", _WRAPPER)
register("fairscale", "FlattenParamsWrapper", Wrapper(hidden="_fpw_module"))


class Fairscale(FsdpProbe):
    name = "fairscale"
    module = "fairscale.nn.data_parallel.fully_sharded_data_parallel"
    unit_frames: ClassVar[dict[str, FindUnit]] = {
        r"fairscale/.*:(_rebuild_full_params|_post_backward_hook|_wait_for_post_backward)$": lambda names: names["self"]
    }

    def install(self) -> None:
        self._wrapper = wrapper = sys.modules[self.module].FullyShardedDataParallel
        self.watch({wrapper: "training_state"}, wrapper, gather="_rebuild_full_params", free="_free_full_params")
        self.observe(wrapper, "assert_state", self.state_assertion)

    def handles(self, module: Any) -> list[Any]:
        return [module] if isinstance(module, self._wrapper) else []

    def module_of(self, handle: Any) -> Any:
        return handle

    def is_unsharded(self, handle: Any) -> bool:
        return bool(vars(handle).get("has_full_params") and handle.params)

    def shards_of(self, handle: Any) -> Iterator[Shard]:
        names = {id(p): f"{path}.{key}" for path, part in handle.named_modules() for key, p in part._parameters.items()}
        for each in handle.params:
            local = getattr(each, "_fp32_shard", each).detach()
            if not hasattr(each, "_param_numels"):  # not flattened
                yield Shard(plain_path(names.get(id(each), "")), tuple(each._orig_size), local, has_gradient(each))
                continue
            first, ranges = handle.rank * local.numel(), pairwise(accumulate(each._param_numels, initial=0))
            for (path, _, key), shape, (start, end) in zip(each._param_infos, each._param_shapes, ranges, strict=False):
                part = local[max(start - first, 0) : max(end - first, 0)]
                yield Shard(plain_path(f"{path}.{key}"), tuple(shape), part, has_gradient(each))
