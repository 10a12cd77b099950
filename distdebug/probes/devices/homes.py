"""Decides on which GPU all of a model belongs, unless its layout may be deliberate."""

import inspect
from collections import Counter
from typing import Any, NamedTuple

from distdebug.recording import events as ev
from distdebug.recording.layouts import weights

_MOVES = {"to", "cuda", "cpu"}


class Allotment(NamedTuple):
    """How the machine's GPUs are shared out between its ranks. Outside a rank, nothing is known."""

    own: str = ""
    taken: frozenset[str] = frozenset()
    """The other ranks' GPUs."""
    spare: bool = True
    """Whether there are enough GPUs for each rank to have several."""


def home_of(layout: ev.Layout, model: Any, gpus: Allotment, *, has_run: bool = False) -> str:
    """Return the GPU on which a model belongs, or "" if it is there or may be anywhere.

    `has_run` says that a forward has succeeded with the weights where they are now.
    """
    devices = Counter(entry.device for entry in weights(layout))
    inputs = {entry.device for entry in layout.entries if entry.role == "input"}
    used = [device for device, _ in devices.most_common() if device != "cpu"]
    if layout.managed or not devices or set(devices) == {gpus.own}:
        return ""
    if len(devices) == 1:
        awaited = gpus.own in inputs and not layout.ran
        return gpus.own if awaited or gpus.taken.intersection(used) else ""
    if has_run or ((gpus.spare or len(used) == 1) and _may_cross_devices(model)):
        return ""
    if gpus.own in {*used, *inputs} or gpus.taken.issuperset(used):
        return gpus.own
    return next((device for device in used if device in inputs), used[0])


def _may_cross_devices(model: Any) -> bool:
    """Whether a model's own code or hooks may move its activations, or else whoever calls its parts one by one."""
    if type(model).forward.__name__ == "_forward_unimplemented":
        return True
    if any(module._forward_pre_hooks or module._forward_hooks for module in model.modules()):
        return True
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    members = (each for kind in kinds if not kind.__module__.startswith("torch.") for each in vars(kind).items())
    methods = (inspect.unwrap(method) for name, method in members if name != "__init__" and inspect.isfunction(method))
    return any(_MOVES.intersection(method.__code__.co_names) for method in methods if inspect.isfunction(method))
