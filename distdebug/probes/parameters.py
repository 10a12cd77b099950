"""What each of an optimizer's parameters is called, and what is meant to keep it equal on the ranks."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.nn import Parameter
from torch.nn.modules import module as nn_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes import inventory
from distdebug.probes.frames import outwards, variables
from distdebug.probes.groups import Groups
from distdebug.probes.models import Models, is_sharded, plain_path
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev

_LARGEST_BARE_TENSOR = 16
"""An optimized tensor that is no nn.Parameter is a weight if it is a few scalars, and else an input or a latent."""
_MOST_REPLACED = 4096


@dataclass(frozen=True)
class _Wrapping:
    """Parameters are known by id, because a weak reference to one would stop torch from swapping it."""

    site: int
    group: str
    trained: dict[int, bool]
    added: dict[int, int]
    """Each with the site that added it."""
    ignored: frozenset[str]


def of_optimizer(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


class Parameters:
    def __init__(self, recorder: Recorder, models: Models, groups: Groups) -> None:
        self._recorder = recorder
        self._models = models
        self._groups = groups
        # Kept on the inner module, since a wrapper that the program never calls may be dropped.
        self._wrappings: Any = WeakIdKeyDictionary()
        self._parts: Any = WeakIdKeyDictionary()
        self._local: Any = WeakIdKeyDictionary()
        self.replaced: deque[int] = deque(maxlen=_MOST_REPLACED)
        """The ids of the parameters of layers that another layer was assigned over."""

    def install(self, patches: Patches) -> None:
        patches.wrap(DistributedDataParallel, "__init__", self._wrap)
        patches.wrap(DistributedDataParallel, "register_comm_hook", self._hook)
        patches.callback(nn_module.register_module_parameter_registration_hook(uncompiled(self._register)).remove)
        patches.callback(nn_module.register_module_module_registration_hook(uncompiled(self._register)).remove)

    def is_in_ddp(self, module: Any) -> bool:
        return module in self._parts

    def _wrap(self, original: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        group = self._groups.live.get(id(ddp.process_group))
        if group is not None and self._recorder.active:
            trained = {id(parameter): parameter.requires_grad for parameter in ddp.module.parameters()}
            wrapping = _Wrapping(
                self._recorder.here(), group.event.id, trained, {}, frozenset(ddp.parameters_to_ignore)
            )
            self._wrappings[ddp.module] = wrapping
            self._parts.update(dict.fromkeys(ddp.module.modules(), wrapping))

    def _hook(self, original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
        original(ddp, state, hook)
        if "localSGD" in getattr(hook, "__name__", ""):  # its replicas are meant to part
            self._local[ddp.module] = True

    def _register(self, module: Any, name: str, value: Any) -> None:
        if isinstance(value, nn_module.Module) and (old := module._modules.get(name)) is not None and old is not value:
            self.replaced += map(id, old.parameters())
        wrapping = self._parts.get(module)
        if wrapping is not None and value is not None and self._recorder.active:
            new = value.parameters() if isinstance(value, nn_module.Module) else [value]
            wrapping.added.update(dict.fromkeys(map(id, new), self._recorder.here()))

    def models(self) -> list[tuple[str, Any]]:
        """Those that were called or wrapped."""
        wrapped = ((type(module).__name__, module) for module in list(self._wrappings))
        return inventory.largest([*((known.name, model) for model, known in self._models.roots()), *wrapped])

    def named(self) -> Iterator[tuple[str, str, Any]]:
        """Every parameter of those, with its model and its path there."""
        for name, model in self.models():
            for path, parameter in inventory.unwrapped(model).named_parameters():
                yield name, plain_path(path), parameter

    def names(self, parameters: list[Any]) -> list[str]:
        known = {}
        for frame in outwards(sys._getframe()):
            if self._recorder.files.is_users(frame.f_code.co_filename):
                known.update({id(value): name for name, value in variables(frame).items()})
        named = list(self.named())
        several = len({model for model, _, _ in named}) > 1
        known.update({id(parameter): f"{model}.{path}" if several else path for model, path, parameter in named})
        return [known.get(id(parameter), f"parameter {index}") for index, parameter in enumerate(parameters)]

    def replicas(self, parameters: list[Any], by_hand: dict[int, str]) -> dict[int, ev.Replica]:
        """By position. Shards that have no copies, and what DDP was told to leave alone, are not replicas."""
        units = (module for _, model in self.models() for module in model.modules() if is_sharded(module))
        apart = {id(parameter) for unit in units for parameter in unit.parameters()}
        homes: dict[int, _Wrapping] = {}
        for module, wrapping in list(self._wrappings.items()):
            for path, parameter in module.named_parameters():
                homes[id(parameter)] = wrapping
                if path in wrapping.ignored or module in self._local:
                    apart.add(id(parameter))
        found = {}
        for index, (parameter, name) in enumerate(zip(parameters, self.names(parameters), strict=True)):
            key, home, size = id(parameter), homes.get(id(parameter)), parameter.numel()
            if key in apart or hasattr(parameter, "_local_tensor"):
                if key in apart and (group := self._replicated_over(parameter)):
                    found[index] = ev.Replica(name, size, "by hand", group)
            elif key in by_hand:
                found[index] = ev.Replica(name, size, "by hand", by_hand[key])
            elif home is None:
                if isinstance(parameter, Parameter) or size <= _LARGEST_BARE_TENSOR:
                    found[index] = ev.Replica(name, size, "outside")
            elif key in home.trained:
                found[index] = ev.Replica(
                    name, size, "reduced" if home.trained[key] else "frozen", home.group, home.site
                )
            else:
                found[index] = ev.Replica(name, size, "added", home.group, home.added.get(key, home.site))
        return found

    def _replicated_over(self, parameter: Any) -> str | None:
        """The group that holds copies of a fully_shard shard. As if by hand, it shares gradients but not the start."""
        placements = list(getattr(parameter, "placements", ()))
        if len(placements) < 2 or not placements[0].is_replicate():
            return None
        group = self._groups.live.get(id(parameter.device_mesh.get_group(0)))
        return group.event.id if group else None
