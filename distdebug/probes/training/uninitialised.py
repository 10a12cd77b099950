"""Finds the tensors that nothing has written between `to_empty` and their model's first forward.

A tensor's version misses a write through `.data`, and its contents miss zeros that are written over fresh pages. So the
first few elements, whose values are arbitrary, get a mark in their lowest byte. A mark that is still there at the
forward shows that nothing was written, and is taken off again before the model reads the tensor.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.tensors import is_capturing, plain, unobserved
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev

_MARK = 0x55
_MARKED_ELEMENTS = 8


class _Marked(NamedTuple):
    site: int
    original: list[int]
    marked: list[int]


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
        self._marks: Any = WeakIdKeyDictionary()
        """By module, then by the name of its parameter or buffer."""
        self._running: tuple[ev.Step, list[_Unwritten]] | None = None
        self._checked: Any = WeakIdKeyDictionary()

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
                marks = self._marks[module] = {}
                for name, head in _heads(module):
                    original = head.flatten().tolist()
                    head[:, 0] = _MARK
                    marks[name] = _Marked(site, original, head.flatten().tolist())

    def on_forward(self, forward: Forward) -> None:
        if not self._marks or forward.module in self._checked or is_capturing():
            return
        self._checked[forward.module] = True
        found = []
        with unobserved():
            for path, module in unwrapped(forward.module).named_modules():
                marks = self._marks.pop(module, {})
                for name, head in _heads(module) if marks else ():
                    if (mark := marks.get(name)) and head.flatten().tolist() == mark.marked:
                        head.copy_(torch.tensor(mark.original, dtype=torch.uint8).view_as(head))
                        found.append(
                            _Unwritten(plain_path(f"{path}.{name}"), mark.site, module, name, _state(module, name))
                        )
        self._running = (forward.step, found) if found else None

    def on_output(self, module: Any, output: Any, outermost: bool) -> None:
        if not (outermost and self._running):
            return
        (step, found), self._running = self._running, None
        parameters = [it for it in found if it.name in it.module._parameters]
        # A buffer that the forward itself has written is a cache or a workspace.
        buffers = [it for it in found if it.name in it.module._buffers and _state(it.module, it.name) == it.state]
        if unwritten := parameters + buffers:
            names = (tuple(it.path for it in each) for each in (parameters, buffers))
            self.recorder.write(ev.Uninitialised(unwritten[0].site, step.site, step.name, *names))


def _heads(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the bytes of the first elements of a module's own tensors, one row for each element."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        local = plain(tensor)
        if local is not None and local.is_contiguous() and local.dtype != torch.bool:
            # Through `.data`, so that autograd's count of the tensor's versions stays as it is.
            head = local.data.view(-1)[:_MARKED_ELEMENTS]
            yield name, head.view(torch.uint8).view(len(head), -1)


def _state(module: Any, name: str) -> tuple[int, int]:
    tensor = module._buffers.get(name)
    return id(tensor), 0 if tensor is None or tensor.is_inference() else tensor._version
