"""The classes that libraries wrap a model in. Each library's file registers its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distdebug.probes.weak import WeakIdMap


class Managed(NamedTuple):
    """Parameters that a wrapper shards over one ProcessGroup and keeps equal over another. Either may be None."""

    parameters: list[Any]
    sharded: Any = None
    replicated: Any = None
    is_flat: bool = False
    """Whether they are flattened before they are sharded."""


@dataclass(frozen=True)
class Wrapper:
    kind: Literal["", "DDP", "FSDP"] = ""
    """How it trains in parallel: by replicating the model as DDP does, or by sharding it as FSDP does."""
    model: str = ""
    """The attribute that holds the model, if paths should begin there."""
    hidden: str = ""
    """An attribute that it inserts into the paths of submodules, and that users never write."""
    moves_tensors: bool = False
    """Whether it moves inputs and parameters between devices by itself."""
    no_sync: Callable[[Any], bool] = lambda wrapper: False
    device: Callable[[Any], str] = lambda wrapper: ""
    """The device that it was built for."""
    moves_inputs: Callable[[Any], bool] = lambda wrapper: False
    managed: Callable[[Any], Iterable[Managed]] = lambda wrapper: ()


_WRAPPERS = {
    ("torch", "OptimizedModule"): Wrapper(model="_orig_mod", hidden="_orig_mod"),
    ("torch", "DataParallel"): Wrapper(model="module", moves_tensors=True),
    ("torch", "ActivationWrapper"): Wrapper(hidden="_checkpoint_wrapped_module"),
}
_NONE = Wrapper()
_by_class = WeakIdMap[Wrapper]()


def register(package: str, class_name: str, wrapper: Wrapper) -> None:
    """The class is named, and not imported, so that a job does not pay for libraries that it does not use."""
    _WRAPPERS[package, class_name] = wrapper
    _by_class.clear()


def wrapper_of(module: Any) -> Wrapper:
    if (wrapper := _by_class.get(type(module))) is None:
        names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__)
        wrapper = _by_class[type(module)] = next((_WRAPPERS[name] for name in names if name in _WRAPPERS), _NONE)
    return wrapper


def wrappers_in(model: Any) -> Iterator[tuple[Any, Wrapper]]:
    """Yield the modules of a model that are wrappers, outermost first."""
    return ((module, wrapper) for module in model.modules() if (wrapper := wrapper_of(module)) is not _NONE)


def unwrapped(model: Any) -> Any:
    while attribute := wrapper_of(model).model:
        model = getattr(model, attribute)
    return model


def hidden_attributes() -> set[str]:
    return {wrapper.hidden for wrapper in _WRAPPERS.values()}


def plain_path(path: str) -> str:
    """Return a module's path as the user wrote it, without the attributes of wrappers."""
    hidden = hidden_attributes()
    return ".".join(part for part in path.split(".") if part not in hidden and part)
