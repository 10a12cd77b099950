"""Finds the tensors that nothing has written between `to_empty` and their model's first forward.

A tensor's version misses a write through `.data`, and its contents miss zeros that are written over fresh pages. So its
storage is flagged as copy-on-write, with no other owner. The first write takes the flag off, and copies nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.tensors import is_capturing, plain, unobserved
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev


class _Unwritten(NamedTuple):
    path: str
    site: int
    module: Any
    name: str
    state: tuple[int, int]


class Uninitialised(Probe):
    name = "to_empty"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._flagged = WeakIdMap[int]()
        """The site of each module's `to_empty`."""
        self._running: tuple[ev.Step, list[_Unwritten]] | None = None
        self._checked = WeakIdMap[bool]()

    def install(self) -> None:
        self.observe(nn.Module, "to_empty", self._to_empty)

    def _to_empty(self, model: Any, *, recurse: bool = True, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is not None:
            return
        site = self.recorder.here()
        self._checked.clear()
        with unobserved():
            for module in model.modules() if recurse else [model]:
                self._flagged[module] = site
                for _, tensor in _own_tensors(module):
                    with suppress(RuntimeError):  # memory that torch did not allocate cannot be flagged
                        torch._lazy_clone(tensor)

    def on_forward(self, forward: Forward) -> None:
        if not self._flagged or forward.module in self._checked or is_capturing():
            return
        self._checked[forward.module] = True
        found = []
        with unobserved():
            for path, module in unwrapped(forward.module).named_modules():
                if (site := self._flagged.pop(module, None)) is None:
                    continue
                for name, tensor in _own_tensors(module):
                    if torch._C._is_cow_tensor(tensor):
                        tensor.untyped_storage().data_ptr()  # counts as a write, so the model runs without the flag
                        found.append(_Unwritten(plain_path(f"{path}.{name}"), site, module, name, _state(module, name)))
        self._running = (forward.step, found) if found else None

    def on_output(self, module: Any, output: Any) -> None:
        if not self._running:
            return
        (step, found), self._running = self._running, None
        parameters = [it for it in found if it.name in it.module._parameters]
        # A buffer that the forward itself has written is a cache or a workspace.
        buffers = [it for it in found if it.name in it.module._buffers and _state(it.module, it.name) == it.state]
        if unwritten := parameters + buffers:
            names = (tuple(it.path for it in each) for each in (parameters, buffers))
            self.recorder.write(ev.Uninitialised(unwritten[0].site, step.site, step.name, *names))


def _own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if (local := plain(tensor)) is not None:
            yield name, local.detach()


def _state(module: Any, name: str) -> tuple[int, int]:
    tensor = module._buffers.get(name)
    return id(tensor), 0 if tensor is None or tensor.is_inference() else tensor._version
