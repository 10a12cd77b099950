"""Changes to other modules that can be taken back."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch._C._dynamo import eval_frame


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile from compiling a probe that runs after a graph break, at no cost per call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class Patches(ExitStack):
    """`close()` undoes everything, last first."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited, or absent from this build of torch
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of `owner.name(*args)` to `wrapper(original, *args)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        # What needs no instance has to stay that way.
        unbound = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
        self.replace(owner, name, staticmethod(uncompiled(wrapped)) if unbound else uncompiled(wrapped))
