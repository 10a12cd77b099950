"""`distdebug.check_placement`: the placement map of objects in this process."""

from typing import Any

import torch

from distdebug.errors import UsageError
from distdebug.probes import inventory
from distdebug.recording import events as ev
from distdebug.views.placement import Placement


def check_placement(model: Any, batch: Any = None, optimizer: Any = None) -> Placement:
    """Map where a model's tensors, a batch and an optimizer's state are, and mark those on the wrong device."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"check_placement takes an nn.Module first, not {type(model).__name__!r}.")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"check_placement takes an optimizer third, not {type(optimizer).__name__!r}.")
    tensors = inventory.leaves(batch, "batch", (torch.Tensor,))
    inputs = [inventory.Item(path, "input", tensor).entry() for path, tensor in tensors]
    name = type(inventory.unwrapped(model)).__name__
    layout = inventory.layout(name, model, inputs, [] if optimizer is None else [optimizer])
    placement = Placement({0: ev.Placed((layout,))}, {}, ranked=False)
    return placement._labelled(simulated=isinstance(vars(torch.Tensor).get("device"), property))
