"""Changes to other modules that can be taken back."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Keep torch.compile from compiling a probe that runs after a graph break, at no cost for each call."""
    with suppress(AttributeError):  # if these have moved, probes are only slower under torch.compile
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Patches(ExitStack):
    """`close()` undoes everything, last first."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited, or absent from this build of torch
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def replace_function(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        needs_no_instance = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
        self.replace(owner, name, staticmethod(uncompiled(function)) if needs_no_instance else uncompiled(function))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of `owner.name(*args)` to `wrapper(original, *args)`.

        Whatever the wrapper raises reaches the job, so a probe that only watches uses `Probe.observe`.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace_function(owner, name, wrapped)
