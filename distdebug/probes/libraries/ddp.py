"""DistributedDataParallel: which parameters it keeps equal, and the steps in which it reduces nothing."""

import re
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.nn.modules import module as nn_module
from torch.nn.parallel import DistributedDataParallel

from distdebug.probes import wrappers
from distdebug.probes.base import Context, Forward, Observation, Probe, Replication
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.frames import outwards, variables
from distdebug.probes.tensors import tensor_text
from distdebug.probes.training.parameters import of_optimizer
from distdebug.probes.training.steps import Steps
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev

_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_READY_TWICE = re.compile(r"Parameter at index (\d+).* has been marked as ready twice")


def _managed(ddp: Any) -> list[wrappers.Managed]:
    trained = [each for path, each in ddp.module.named_parameters() if path not in ddp.parameters_to_ignore]
    return [wrappers.Managed(trained, replicated=ddp.process_group)]


wrappers.register(
    "torch",
    "DistributedDataParallel",
    wrappers.Wrapper(
        "DDP",
        model="module",
        no_sync=lambda ddp: not ddp.require_backward_grad_sync,
        device=lambda ddp: "" if ddp.is_multi_device_module else str(ddp.device),
        moves_inputs=lambda ddp: bool(ddp.device_ids),
        managed=_managed,
    ),
)


@dataclass(eq=False)
class _Wrapping:
    """What DDP saw of a model. Parameters are known by id, since a weak reference stops torch from swapping one."""

    site: int
    group: str
    trained: dict[int, bool]
    ignored: frozenset[str]
    added: dict[int, int] = field(default_factory=dict)
    """The parameters that were added later, each with the site that added it."""
    is_local: bool = False
    """Whether its comm hook leaves the gradients unreduced on purpose, as local SGD's does."""


class Ddp(Probe):
    name = "DDP"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups = context.get(Groups)
        self._ddps = WeakIdMap[bool]()
        # Kept on the inner module and its parts, since a wrapper that the program never calls may be dropped.
        self._wrappings = WeakIdMap[_Wrapping]()
        self._parts = WeakIdMap[_Wrapping]()
        self._latest: weakref.ref[Any] | None = None
        self._syncing: set[_Wrapping] = set()
        """The models whose gradients the next backward should reduce."""
        self._unreduced: dict[_Wrapping, tuple[ev.Unreduced, int]] = {}
        self._buckets, self._usual_buckets = 0, 1
        self._groups_used: set[str] = set()

    def install(self) -> None:
        self.observe(DistributedDataParallel, "__init__", self._wrap)
        self.observe(DistributedDataParallel, "register_comm_hook", self._register_comm_hook)
        self.observe(Join, "__enter__", self._enter_join)
        self.observe(Join, "__exit__", self._exit_join)
        hook = self.guarded(self._add_to_module)
        self.patches.callback(nn_module.register_module_parameter_registration_hook(hook).remove)
        self.patches.callback(nn_module.register_module_module_registration_hook(hook).remove)

    def _wrap(self, ddp: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None and (group := self._groups.live.get(id(ddp.process_group))):
            trained = {id(parameter): parameter.requires_grad for parameter in ddp.module.parameters()}
            wrapping = _Wrapping(self.recorder.here(), group.event.id, trained, frozenset(ddp.parameters_to_ignore))
            self._wrappings[ddp.module] = wrapping
            self._parts.update(dict.fromkeys(ddp.module.modules(), wrapping))
            self.context.models.wrapped[ddp.module] = str(ddp.device)

    def _register_comm_hook(self, ddp: Any, state: Any, hook: Any) -> Observation:
        if wrapping := self._wrappings.get(ddp.module):
            wrapping.is_local = hasattr(state, "start_localSGD_iter")  # torch's PostLocalSGDState
        yield None

    def _add_to_module(self, module: Any, _name: str, value: Any) -> None:
        if value is not None and (wrapping := self._parts.get(module)):
            new = value.parameters() if isinstance(value, nn_module.Module) else [value]
            wrapping.added.update(dict.fromkeys(map(id, new), self.recorder.here()))

    def _enter_join(self, join: Any) -> Observation:
        self.context.get(Steps).joined = join._enable
        yield None

    def _exit_join(self, *_: Any) -> Observation:
        yield None
        self.context.get(Steps).joined = False

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        if self._syncing:
            self._buckets += call.is_ddp_reduction
            self._groups_used.add(call.group)
        if call.role is ev.Role.SETUP and call.issuer is ev.Issuer.DDP:
            self._record_model(call)

    def _record_model(self, call: ev.Call) -> None:
        """Record a model at its constructor's first op, which is where different models would hang."""
        callers = (
            variables(frame).get("self") for frame in outwards(sys._getframe(1)) if frame.f_code.co_name == "__init__"
        )
        ddp = next((each for each in callers if isinstance(each, DistributedDataParallel)), None)
        if ddp is not None and ddp not in self._ddps:
            self._ddps[ddp] = True
            named = [each for each in ddp.module.named_parameters() if each[1].requires_grad]
            named += ddp.module.named_buffers()
            tensors = {name: tensor_text(tensor) for name, tensor in named if name not in ddp.parameters_to_ignore}
            self.recorder.write(ev.Model(call.site, call.group, tensors))

    def on_forward(self, forward: Forward) -> None:
        step, through_ddp = forward.step, forward.model.wrapper.kind == "DDP"
        self._latest = forward.model.wrapper_module if through_ddp else self._latest
        inner = wrappers.unwrapped(forward.model.wrapper_module()) if through_ddp else forward.module
        if not step.grad or (wrapping := self._parts.get(inner)) is None:
            return
        if through_ddp and not step.no_sync:
            self._syncing.add(wrapping)
        else:
            self._unreduced[wrapping] = ("no_sync" if through_ddp else "bypass", step.site)

    def on_backward(self, losses: Any, site: int) -> None:
        self._buckets, self._groups_used = 0, set()

    def on_backward_end(self) -> None:
        if not self._syncing:
            return
        for wrapping in self._syncing:
            if wrapping.group in self._groups_used:
                self._unreduced.pop(wrapping, None)
        self._syncing.clear()
        # DDP complains of unused parameters only at the next forward, which a hung job never reaches.
        if self._buckets < self._usual_buckets and self._latest and (ddp := self._latest()) is not None:
            try:
                ddp.reducer._check_reducer_finalized()
            except RuntimeError as error:
                self.recorder.write(ev.UnusedParameters(self._named_in(str(error)) or ("some parameters",)))
            else:
                if self._buckets == 0:
                    self.recorder.write(ev.UnusedParameters(()))
        self._usual_buckets = max(self._buckets, 1)

    def skipped_reduction(self, optimizer: Any) -> tuple[ev.Unreduced, int] | None:
        held = set(map(id, of_optimizer(optimizer))) if self._unreduced else set()
        wrapping = next((each for each in self._unreduced if not held.isdisjoint(each.trained)), None)
        return self._unreduced.pop(wrapping) if wrapping else None

    def replication(self) -> dict[int, Replication | None]:
        found: dict[int, Replication | None] = {}
        for module, wrapping in list(self._wrappings.items()):
            for path, parameter in module.named_parameters():
                key, group = id(parameter), wrapping.group
                if path in wrapping.ignored or wrapping.is_local:
                    found[key] = None
                elif key in wrapping.trained:
                    found[key] = Replication("reduced" if wrapping.trained[key] else "frozen", group, wrapping.site)
                else:
                    found[key] = Replication("added", group, wrapping.added.get(key, wrapping.site))
        return found

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        error.parameters = self._named_in(error.message)

    def _named_in(self, message: str) -> tuple[str, ...]:
        """Return the names of the parameters that one of DDP's errors gives by index."""
        match, ddp = _UNUSED.search(message) or _READY_TWICE.search(message), self._latest() if self._latest else None
        if match is None or ddp is None:
            return ()
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        reduced = [names.get(id(parameter), "?") for parameter in ddp._build_params_for_reducer()[0]]
        return tuple(reduced[index] for index in sorted(map(int, match[1].split())) if index < len(reduced))

    def on_recovery(self) -> list[str]:
        self._syncing.clear()
        for ddp in list(self._ddps):
            # Its constructor may never have finished.
            if hasattr(ddp, "reducer") and ddp.process_group in c10d._world.pg_map:
                # This forgets the half-done reduction. All ranks then rebuild their buckets in the same step.
                ddp._update_process_group(ddp.process_group)
                ddp.require_forward_param_sync = True
                if ddp.static_graph:
                    _renew_reducer(ddp)
        return []


def _renew_reducer(ddp: Any) -> None:
    """A static graph's reducer cannot go back to its first iteration, so make a new one as unpickling does."""
    ddp.reducer._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), True)
    ddp.reducer._set_static_graph()
    ddp.logger._set_static_graph()
    ddp._static_graph_delay_allreduce_enqueued = False
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
