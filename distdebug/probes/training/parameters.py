"""The job's optimizers and parameters, under the names that the user knows them by."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as nn_module

from distdebug.probes import inventory, origins
from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.frames import outwards, variables
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import plain_path, unwrapped

_MOST_REPLACED = 4096


def of_optimizer(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


class Parameters(Probe):
    name = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.optimizers = WeakIdMap[origins.Origin]()
        """Every optimizer, with the `Origin` of its creation."""
        self.replaced: deque[int] = deque(maxlen=_MOST_REPLACED)
        """The ids of the parameters of layers that another layer was assigned over."""

    def install(self) -> None:
        self.observe(torch.optim.Optimizer, "__init__", self._new_optimizer)
        self.patches.callback(nn_module.register_module_module_registration_hook(self.guarded(self._assign)).remove)

    def _new_optimizer(self, optimizer: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None:
            self.optimizers[optimizer] = origins.here("made", self.recorder.files)

    def _assign(self, module: Any, name: str, layer: Any) -> None:
        if (old := module._modules.get(name)) is not None and old is not layer:
            self.replaced += map(id, old.parameters())

    def optimized(self) -> list[Any]:
        return [parameter for optimizer in list(self.optimizers) for parameter in of_optimizer(optimizer)]

    def models(self) -> list[tuple[str, Any]]:
        """Return the models that were called or wrapped, with their names."""
        models = self.context.models
        wrapped = ((type(module).__name__, module) for module in list(models.wrapped))
        return inventory.largest([*((model.name, module) for module, model in models.called()), *wrapped])

    def named(self) -> Iterator[tuple[str, str, Any]]:
        """Yield every parameter of those models, with the model's name and the parameter's path."""
        for name, model in self.models():
            for path, parameter in unwrapped(model).named_parameters():
                yield name, plain_path(path), parameter

    def names(self, parameters: list[Any]) -> list[str]:
        """Name parameters by their paths, or by the variables that hold them if they are in no model."""
        frames = filter(self.recorder.files.is_users_frame, outwards(sys._getframe(1)))
        known = {id(value): name for frame in frames for name, value in variables(frame).items()}
        named = list(self.named())
        several = len({model for model, _, _ in named}) > 1
        known.update({id(parameter): f"{model}.{path}" if several else path for model, path, parameter in named})
        return [known.get(id(parameter), f"parameter {index}") for index, parameter in enumerate(parameters)]
