"""Which models a rank has now, and what the user calls them and their parts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from torch import nn

from distdebug.probes import inventory
from distdebug.probes.base import Context
from distdebug.probes.frames import is_self, main_frame, outwards, variables
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import plain_path, unwrapped

Named = tuple[str, Any]
_MOST_MEMBERS = 200
_HISTORY = re.compile(r"_+|_\d+|_oh|Out")


class ModelNames:
    def __init__(self, context: Context) -> None:
        self._files = context.recorder.files
        self._seen = WeakIdMap[str]()
        """The modules that were called or moved, oldest first, each with the last name that was found for it."""

    def remember(self, module: Any, name: str = "") -> None:
        self._seen[module] = self._seen.pop(module, "") or name

    def models(self, names: Mapping[str, Any] | None = None) -> list[Named]:
        """Return the outermost models among the user's variables and `names`, and those that were called or moved."""
        # A model is shown under the first of its names. IPython's `_` and `Out` only keep old models alive.
        pairs = (each for each in (*self._variables(), *(names or {}).items()) if not _HISTORY.fullmatch(each[0]))
        held = [each for name, value in pairs for each in self._modules_in(name, value)]
        named = [(name, module) for name, module in held if name != "self"]
        for name, module in reversed(named):
            if module in self._seen:
                self._seen[module] = name
        unnamed = [(self._seen.get(module) or _class_name(module), module) for name, module in held if name == "self"]
        return inventory.largest([*named, *unnamed, *self._not_replaced(named)])

    def _modules_in(self, name: str, value: Any) -> list[Named]:
        if _is_module(value):
            return [(name, value)]
        return [(name + step, it) for step, it in _members(value) if _is_module(it) and it in self._seen]

    def path_of(self, module: Any) -> str:
        """Return what the user would write for a module, such as `model.mid`, or else the name of its class."""
        for name, model in self.models():
            if model is module:
                return name
            for path, part in unwrapped(model).named_modules():
                if part is module:
                    return ".".join(filter(None, (name, plain_path(path))))
        return _class_name(module)

    def _variables(self) -> Iterator[Named]:
        """Yield the user's variables, outermost first, since ranks in different functions have those in common."""
        frames = list(filter(self._files.is_users_frame, outwards(main_frame())))[::-1]
        for frame in frames:
            yield from list(frame.f_globals.items())
        for frame in frames:
            yield from (("self" if is_self(frame, *each) else each[0], each[1]) for each in variables(frame).items())

    def _not_replaced(self, named: list[Named]) -> list[Named]:
        """Return the models that no variable holds, unless another has taken their place.

        A model that was replaced lives on until the garbage collector runs, or for as long as a traceback holds it.
        """
        taken = {name for name, _ in named}
        kinds = {_class_name(module) for _, module in named}
        kept = []
        # The parts of a replaced model go with it.
        for name, module in reversed(inventory.largest((name, module) for module, name in list(self._seen.items()))):
            kind = _class_name(module)
            if name not in taken and (name or kind not in kinds):
                kept.append((name or kind, module))
                taken.update([name] if name else [])
                kinds.add(kind)
        return kept[::-1]


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)  # isinstance would run the code of a lazy proxy


def _class_name(module: Any) -> str:
    return type(unwrapped(module)).__name__


def _members(value: Any) -> list[Named]:
    """Return what is directly inside a value, each after the step to it, as in `trainer.model` or `ensemble[0]`."""
    if type(value) in (list, tuple):
        return [(f"[{index}]", it) for index, it in enumerate(value[:_MOST_MEMBERS])]
    if type(value) is dict:
        return [(f"[{key!r}]", it) for key, it in list(islice(value.items(), _MOST_MEMBERS)) if type(key) in (str, int)]
    if not issubclass(type(value), (ModuleType, type)):
        with suppress(AttributeError):
            return [(f".{key}", it) for key, it in list(object.__getattribute__(value, "__dict__").items())]
    return []
