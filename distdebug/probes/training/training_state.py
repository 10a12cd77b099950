"""Finds what a checkpoint has to hold, among the user's variables: models, their copies and generators."""

import pickle
import random
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from distdebug.probes import inventory
from distdebug.probes.base import Context
from distdebug.probes.frames import outwards, variables
from distdebug.probes.tensors import plain, storage_id, unobserved
from distdebug.probes.training.parameters import Parameters
from distdebug.probes.training.resumes import Resumes
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev
from distdebug.text.words import printable

_MOST_VARIABLES, _MOST_ATTRIBUTES, _DEPTH = 4096, 256, 2
_ATOMS = frozenset({int, float, bool, str, bytes, type(None), ModuleType, FunctionType, MethodType, type})
_OPAQUE = (torch.Tensor, torch.optim.Optimizer, type, ModuleType)

Variables = list[tuple[str, Any]]


def reachable(context: Context) -> Variables:
    """List the user's variables, then their attributes and so on, each once, without running any code of theirs."""
    frames = list(filter(context.recorder.files.is_users_frame, outwards(sys._getframe(1))))[::-1]
    scopes = [*map(variables, frames), *{id(frame.f_globals): frame.f_globals for frame in frames}.values()]
    level = [(name, value) for scope in scopes for name, value in list(scope.items()) if str(name)[:1] != "_"]
    found: dict[int, tuple[str, Any]] = {}
    for depth in range(_DEPTH + 1):
        fresh = {id(it[1]): it for it in reversed(level) if type(it[1]) not in _ATOMS and id(it[1]) not in found}
        level = list(reversed(fresh.values()))[: _MOST_VARIABLES - len(found)]
        found |= {id(value): (name, value) for name, value in level}
        if depth < _DEPTH:
            level = [(f"{name}.{key}", part) for name, value in level for key, part in _attributes(value)]
    return list(found.values())


def _attributes(value: Any) -> Variables:
    kind = type(value)
    if issubclass(kind, _OPAQUE) or not kind.__dictoffset__:
        return []
    try:
        attributes = list(islice(object.__getattribute__(value, "__dict__").items(), _MOST_ATTRIBUTES))
    except AttributeError:
        return []
    if issubclass(kind, nn.Module):
        return [*(each for each in attributes if each[0][0] != "_"), *islice(value._modules.items(), 8)]
    return attributes


def of_type(found: Variables, *kinds: type) -> dict[str, Any]:
    return {printable(str(name)): value for name, value in found if issubclass(type(value), kinds)}


def generators_in(found: Variables) -> dict[str, Any]:
    """Return the program's own generators. They are small, so they can be kept from one step to the next."""
    numpy = sys.modules.get("numpy.random")
    own = of_type(found, torch._C.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return {f"`{name}`": each for name, each in own.items() if not isinstance(each, random.SystemRandom)}


def generator_states(own: dict[str, Any]) -> dict[str, int]:
    """Return a checksum of each generator's state. That of a GPU's is a seed and an offset, which the host has."""
    every = {"torch": torch.default_generator, "random": random, **own}
    if numpy := sys.modules.get("numpy.random"):
        every["numpy"] = numpy.mtrand._rand
    if torch.cuda.is_initialized():
        every["CUDA"] = torch.cuda.default_generators[torch.cuda.current_device()]
    with unobserved():
        return {name: _state(generator) for name, generator in every.items()}


def _state(generator: Any) -> int:
    if hasattr(generator, "getstate"):
        return hash(generator.getstate()[1]) & 0xFFFFFFFF
    if type(generator).__module__.startswith("numpy."):
        state = (getattr(generator, "bit_generator", None) or generator._bit_generator).state["state"]
        return zlib.crc32(pickle.dumps([getattr(each, "tobytes", lambda it=each: it)() for each in state.values()]))
    return zlib.crc32(generator.get_state().numpy())


def tracked(context: Context, found: Variables, optimizer: Any, called: set[int]) -> list[tuple[ev.Tracked, Any]]:
    """List the tensors of an update's fingerprint. `called` has the ids of the modules that its forwards called."""
    groups = {id(each): n for n, group in enumerate(optimizer.param_groups) for each in group["params"]}
    optimizers = [optimizer, *context.get(Parameters).optimizers]
    held = {id(each) for it in optimizers for group in it.param_groups for each in group["params"]}
    ever_called = {id(module) for module, _ in context.models.called()}
    named = [*of_type(found, nn.Module).items(), *context.get(Parameters).models()]
    models = [(name, model, set(map(id, model.modules()))) for name, model in inventory.largest(named)]
    trained = {id(model) for _, model, _ in models if any(id(each) in groups for each in model.parameters())}
    trained = trained or {id(model) for _, model, parts in models if not called.isdisjoint(parts)}
    names: dict[int, str] = {}
    entries = []

    def add(name: str, tensor: Any, role: ev.TrackedRole, in_model: bool) -> None:
        key, shape = id(tensor), () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        if in_model or key not in names:
            role, group = "parameter" if key in held else role, -1 if key in names else groups.get(key, -1)
            tied, loaded = names.get(key, ""), context.get(Resumes).loaded_at.get(key)
            entry = ev.Tracked(printable(name), shape, role, in_model, group, tensor.requires_grad, tied, loaded)
            entries.append((entry, tensor))
            names.setdefault(key, entry.name)

    for name, model, parts in sorted(models, key=lambda each: id(each[1]) not in trained):
        is_trained, is_used = id(model) in trained, not ever_called.isdisjoint(parts)
        for path, tensor, role in _tensors_of(model):
            bare = is_trained and len(trained) == 1
            add(
                path if bare else f"{name}.{path}",
                tensor,
                role if is_used or role == "transient" else "copy",
                is_trained,
            )
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    variable = {id(value): name for name, value in of_type(found, torch.Tensor).items()}
    for index, parameter in enumerate(parameters):
        add(variable.get(id(parameter), f"parameter {index}"), parameter, "parameter", False)
    for name, tensor in _mirrors(found, parameters, optimizers):
        add(name, tensor, "copy", False)
    return entries


def _tensors_of(model: Any) -> Iterator[tuple[str, Any, ev.TrackedRole]]:
    for path, module in unwrapped(model).named_modules():
        prefix = f"{plain_path(path)}." if plain_path(path) else ""
        yield from ((prefix + name, each, "frozen") for name, each in module._parameters.items() if each is not None)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield prefix + name, buffer, "transient" if name in module._non_persistent_buffers_set else "buffer"


def _mirrors(found: Variables, parameters: list[Any], optimizers: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors of each list or dict that holds a copy of every parameter, as a hand-made EMA does."""
    shapes = Counter(tuple(each.shape) for each in parameters if each.requires_grad)
    for name, container in of_type(found, dict, list, tuple).items():
        if not shapes.total() <= len(container) <= _MOST_VARIABLES:
            continue
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
        tensors = [(key, it) for key, it in items if isinstance(key, (str, int)) and plain(it) is not None]
        if shapes <= Counter(tuple(each.shape) for _, each in tensors):
            states = (each for it in optimizers for state in it.state.values() if state for each in state.values())
            originals = map(plain, (*parameters, *(each.grad for each in parameters), *states))
            views = {storage_id(each) for each in originals if each is not None}
            if views.isdisjoint(storage_id(plain(each)) for _, each in tensors):
                yield from ((f"{name}[{key!r}]", each) for key, each in tensors)
