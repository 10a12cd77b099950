"""Lists the tensors of models, batches and optimizers, with where each one is."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distdebug.probes.tensors import device_name, dtype_name
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import plain_path, unwrapped, wrappers_in
from distdebug.recording import events as ev

_MOST_ITEMS = 256
_DEEPEST = 4
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_forward_parameters = WeakIdMap[tuple[str, ...]]()


class Item(NamedTuple):
    path: str
    role: ev.TensorRole
    tensor: Any

    def entry(self) -> ev.Entry:
        tensor = self.tensor
        shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
        return ev.Entry(self.path, self.role, device_name(tensor.device), dtype_name(tensor.dtype), shape)


def leaves(
    value: Any, path: str, kinds: tuple[type, ...], depth: int = 0, most: int = _MOST_ITEMS
) -> Iterator[tuple[str, Any]]:
    """Yield the values of some kinds inside containers, each with the expression that reaches it."""
    parts: Iterable[tuple[str, Any]] = ()
    if isinstance(value, kinds):
        yield path, value
        return
    if isinstance(value, Mapping):
        parts = ((f"[{key!r}]", item) for key, item in list(value.items()) if isinstance(key, (str, int)))
    elif isinstance(value, (list, tuple)):
        parts = ((f"[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for _, (step, part) in zip(range(most if depth < _DEEPEST else 0), parts, strict=False):
        yield from leaves(part, path + step, kinds, depth + 1, most)


def tensors(value: Any, most: int = _MOST_ITEMS) -> list[Any]:
    """List the tensors among the `leaves` of a value."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, tensor in leaves(value, "", (torch.Tensor,), most=most)]


def of_model(model: Any, optimizers: Iterable[Any] = ()) -> Iterator[Item]:
    root = unwrapped(model)
    # After a load, ZeroRedundancyOptimizer has None for the parameters of other ranks.
    states = {id(p): state for optimizer in optimizers for p, state in list(optimizer.state.items()) if state}
    registered = {id(module) for module in root.modules()}
    for raw_path, module in root.named_modules():
        prefix = plain_path(raw_path) + "." if plain_path(raw_path) else ""
        for name, parameter in module.named_parameters(recurse=False):
            yield Item(prefix + name, "parameter", parameter)
            if parameter.is_leaf and parameter.grad is not None:
                yield Item(prefix + name, "gradient", parameter.grad)
            for key, value in states.get(id(parameter), {}).items():
                if isinstance(value, torch.Tensor):
                    yield Item(f"{prefix}{name}:{key}", "optimizer", value)
        yield from (Item(prefix + name, "buffer", buffer) for name, buffer in module.named_buffers(recurse=False))
        yield from _unregistered(module, prefix, registered)


def _unregistered(module: Any, prefix: str, registered: set[int]) -> Iterator[Item]:
    """Yield a module's tensors that `.to(device)` does not reach."""
    if type(module).__module__.startswith(("torch.", "fairscale.")) and not isinstance(module, nn.Sequential):
        return  # such as an RNN's list of its own weights
    known = {id(tensor) for tensor in (*module._parameters.values(), *module._buffers.values())}
    for name, value in list(vars(module).items()):
        if name in _MODULE_FIELDS:
            continue
        for path, found in leaves(value, prefix + name, (torch.Tensor, nn.Module)):
            if isinstance(found, torch.Tensor):
                if id(found) not in known:
                    yield Item(path, "attribute", found)
            elif id(found) not in registered:
                named = (*found.named_parameters(), *found.named_buffers())
                yield from (Item(f"{path}.{inner}", "unregistered", tensor) for inner, tensor in named)


def of_inputs(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Item]:
    """List the tensors among a call's arguments, under the names that the module's forward gives them."""
    names, items = _parameter_names(type(unwrapped(module))), []
    for name, value in (*zip(names, args, strict=False), *enumerate(args[len(names) :], len(names)), *kwargs.items()):
        path = name if isinstance(name, str) else f"args[{name}]"
        if isinstance(value, torch.Tensor):
            items.append(Item(path, "input", value))
        elif value is not None:
            items += (Item(inner, "input", tensor) for inner, tensor in leaves(value, path, (torch.Tensor,)))
    return items


def _parameter_names(kind: type) -> tuple[str, ...]:
    if (names := _forward_parameters.get(kind)) is None:
        forward = inspect.getattr_static(kind, "forward")
        code = inspect.unwrap(forward).__code__ if inspect.isfunction(forward) else None
        names = _forward_parameters[kind] = code.co_varnames[1 : code.co_argcount] if code else ()
    return names


def layout(name: str, model: Any, inputs: Iterable[ev.Entry], optimizers: Iterable[Any]) -> ev.Layout:
    wrappers = list(wrappers_in(model))
    entries = (*(item.entry() for item in of_model(model, optimizers)), *inputs)
    wrapped_on = next(filter(None, (wrapper.device(module) for module, wrapper in wrappers)), "")
    # accelerate's hooks move tensors too.
    managed = any(wrapper.moves_tensors for _, wrapper in wrappers) or any(
        "_hf_hook" in vars(m) for m in model.modules()
    )
    return ev.Layout(
        name, entries, wrapped_on, managed, any(wrapper.moves_inputs(module) for module, wrapper in wrappers)
    )


def largest(models: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Keep the models that are not part of another, each under its first name."""
    by_id: dict[int, tuple[str, Any]] = {}
    for name, model in models:
        by_id.setdefault(id(model), (name, model))
    inner = {id(part) for _, model in by_id.values() for part in model.modules() if part is not model}
    return [(name, model) for key, (name, model) in by_id.items() if key not in inner and _holds_tensors(model)]


def _holds_tensors(model: Any) -> bool:
    return next(of_model(model), None) is not None
