"""FSDP1, which is torch's `FullyShardedDataParallel`."""

import re
import sys
from collections.abc import Iterator
from inspect import signature
from typing import Any, ClassVar

import torch

from distdebug.probes import wrappers
from distdebug.probes.base import Observation
from distdebug.probes.c10d.callers import FindUnit
from distdebug.probes.frames import outwards, variables
from distdebug.probes.libraries.fsdp import FsdpProbe, Shard, has_gradient


def _managed(unit: Any) -> Iterator[wrappers.Managed]:
    if handle := vars(unit).get("_handle"):
        parameters = [handle.flat_param, *(handle.flat_param._params or ())]
        # A hybrid strategy whose shards are whole becomes NO_SHARD, which reduces in `process_group` alone.
        if handle.uses_sharded_strategy:
            yield wrappers.Managed(parameters, unit.process_group, vars(unit).get("_inter_node_pg"), is_flat=True)
        else:
            yield wrappers.Managed(parameters, replicated=unit.process_group, is_flat=True)


_WRAPPER = wrappers.Wrapper(
    "FSDP",
    hidden="_fsdp_wrapped_module",
    moves_tensors=True,
    no_sync=lambda unit: not vars(unit).get("_sync_gradients", True),
    managed=_managed,
)
wrappers.register("torch", "FullyShardedDataParallel", _WRAPPER)


class Fsdp1(FsdpProbe):
    name = "FSDP1"
    module = "torch.distributed.fsdp"
    unit_frames: ClassVar[dict[str, FindUnit]] = {
        r"_flat_param\.py:_all_gather_flat_param": lambda names: names["self"]._fully_sharded_module,
        r"fsdp/_runtime_utils\.py:_reduce_grad": lambda names: names["handle"]._fully_sharded_module,
    }

    def install(self) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
        from torch.distributed.fsdp._flat_param import FlatParamHandle

        self._wrapper = FullyShardedDataParallel
        states = {FlatParamHandle: "_training_state", FullyShardedDataParallel: "training_state"}
        self.watch(states, FlatParamHandle, gather="unshard", free="reshard")
        self.observe(FullyShardedDataParallel, "_assert_state", self.state_assertion)
        self.observe(_runtime_utils, "_assert_in_training_states", self.state_assertion)
        self.observe(_runtime_utils, "_p_assert", self._handle_assertion)
        if self.context.settings.launched:
            self.observe(FullyShardedDataParallel, "__init__", self._default_to_cpu)

    def _default_to_cpu(self, *args: Any, **kwargs: Any) -> Observation:
        """With no accelerator, FSDP1 refuses to run unless it is told to use the CPU."""
        bound = signature(self._wrapper.__init__).bind_partial(*args, **kwargs)
        if bound.arguments.get("device_id") is None and torch._C._get_accelerator().type == "cpu":
            bound.arguments["device_id"] = torch.device("cpu")
        yield bound

    def _handle_assertion(self, holds: Any, text: str, *_args: Any, **_kwargs: Any) -> Observation:
        if not holds and (expected := re.findall(r"`((?:BACKWARD|FORWARD|IDLE)\w*)`", text)):
            handles = (variables(frame).get("handle") for frame in outwards(sys._getframe(1)))
            if handle := next(filter(None, handles), None):
                self.record_refusal(handle, tuple(expected), handle._training_state.name)
        yield None

    def refusal_in(self, message: str) -> tuple[tuple[str, ...], str] | None:
        if message.startswith("Cannot manually unshard parameters"):
            return ("IDLE",), "FORWARD_BACKWARD" if "forward/backward" in message else "SUMMON_FULL_PARAMS"
        match = re.match(r"Expects the handle training to be IDLE but got HandleTrainingState\.(\w+)", message)
        return (("IDLE",), match[1]) if match else None

    def handles(self, module: Any) -> list[Any]:
        return [vars(module).get("_handle") or module] if isinstance(module, self._wrapper) else []

    def module_of(self, handle: Any) -> Any:
        if isinstance(handle, self._wrapper):
            return None if vars(handle).get("_handle") else handle
        return handle._fully_sharded_module

    def is_unsharded(self, handle: Any) -> bool:
        return not isinstance(handle, self._wrapper) and not handle.needs_unshard()

    def shards_of(self, handle: Any) -> Iterator[Shard]:
        if isinstance(handle, self._wrapper):
            return
        flat = handle.flat_param
        local = getattr(flat, "_local_shard", flat).detach()
        for name, shape, part in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
            start, length = (part.offset_in_shard, part.numel_in_shard) if part.in_shard else (0, 0)
            yield Shard(wrappers.plain_path(name), tuple(shape), local[start : start + length], has_gradient(flat))
