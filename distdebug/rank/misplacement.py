"""After a device error, works out which tensor was in the wrong place and how it got there.

Real CUDA's error names only the devices, so the suspects are found from the traceback's frames.
"""

import ast
import re
import traceback
from collections.abc import Iterator
from typing import Any

from torch import nn

from distdebug.probes import inventory, origins
from distdebug.probes.frames import variables
from distdebug.probes.inventory import Item
from distdebug.probes.models import plain_path
from distdebug.probes.recorder import source_of
from distdebug.probes.suite import Probes
from distdebug.rank.mentions import Mentions
from distdebug.recording import events as ev
from distdebug.recording.sources import OWN_CODE
from distdebug.text import syntax

_DEVICE_ERROR = re.compile(
    r"to be on the same device|must be on the same device|and weight type .* should be the same|"
    r"indices should be either on cpu|is not on the expected device|are not at the same device|"
    r"input module must be on the same type of devices"
)
_FACTORIES = {"zeros", "ones", "empty", "full", "arange", "linspace", "eye", "rand", "randn", "randint", "tensor"}
_FACTORIES |= {"randperm", "Tensor", "LongTensor", "FloatTensor", "from_numpy", "as_tensor", "hann_window"}


def find_misplacement(error: BaseException, probes: Probes) -> ev.Misplacement | None:
    if not isinstance(error, (RuntimeError, ValueError)) or not _DEVICE_ERROR.search(str(error)):
        return None
    scene = _Scene(error, probes)
    operands = list(getattr(error, "operands", ())) or scene.suspects()
    expected = probes.devices.expected
    devices = {str(tensor.device) for tensor in operands}
    if len(devices) < 2:
        return scene.made_on_the_line(operands, expected)
    # The CPU is the odd one out if it is there; then whatever is not this rank's GPU; then data, before weights.
    ranked = sorted(operands, key=lambda t: (not t.is_cpu, str(t.device) == expected, isinstance(t, nn.Parameter)))
    odd = ranked[0]
    other = next(tensor for tensor in operands if tensor.device != odd.device)
    return ev.Misplacement(scene.describe(odd), scene.describe(other), expected, *scene.module_names())


class _Scene:
    def __init__(self, error: BaseException, probes: Probes) -> None:
        self._probes = probes
        self._recorder = probes.recorder
        passed = list(traceback.walk_tb(error.__traceback__))
        self._frames = [(frame, line) for frame, line in passed if not frame.f_code.co_filename.startswith(OWN_CODE)]
        self._users = [(f, line) for f, line in self._frames if self._recorder.files.is_users(f.f_code.co_filename)]
        calls = (variables(frame) for frame, _ in self._frames if frame.f_code.co_name == "_call_impl")
        self._calls = [(names["self"], names.get("args", ()), names.get("kwargs", {})) for names in calls]
        names = {name: value for frame, _ in self._users for name, value in variables(frame).items()}
        self._models = inventory.largest([*probes.devices.models(names), *(("", call[0]) for call in self._calls[:1])])

    def module_names(self) -> tuple[str, str]:
        """The model that was running, and the path of its innermost module."""
        for module, _, _ in reversed(self._calls):
            for name, model in self._models:
                for path, part in inventory.unwrapped(model).named_modules():
                    if part is module:
                        return name or type(model).__name__, plain_path(path)
        return "", ""

    def suspects(self) -> list[Any]:
        """The tensors that the failing statement mentions, or else the arguments of the library call."""
        for frame, line in reversed(self._frames[-2:]):
            mentioned = [tensor for _, tensor in Mentions(frame, line).tensors()]
            tensors = [tensor for tensor in mentioned if not tensor.is_meta and (tensor.dim() or not tensor.is_cpu)]
            if len({tensor.device for tensor in tensors}) > 1:
                return tensors
        items = (item for item in self._items() if item.role in ("parameter", "optimizer") and item.tensor.dim())
        files = " ".join(frame.f_code.co_filename for frame, _ in self._frames)
        of_whole_model = "torch/optim" in files or ("nn/parallel" in files and not self._calls)
        return [item.tensor for item in items] if of_whole_model else tensors

    def made_on_the_line(self, operands: list[Any], expected: str) -> ev.Misplacement | None:
        """The odd tensor was a temporary, which is gone. A factory call with no device gives it away."""
        if not self._users or not operands or operands[0].is_cpu:
            return None
        frame, line = self._users[-1]
        for node in Mentions(frame, line).nodes:
            is_factory = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _FACTORIES
            if is_factory and "device" not in ast.unparse(node):
                stack = self._stack(frame.f_code.co_filename, line, frame.f_code.co_name)
                odd = ev.Suspect(ast.unparse(node), "value", "cpu", "made", stack)
                return ev.Misplacement(odd, self.describe(operands[0]), expected, *self.module_names())
        return None

    def _items(self) -> Iterator[Item]:
        paths = [{path for path, _ in inventory.unwrapped(model).named_parameters()} for _, model in self._models]
        alike = sum(map(len, paths)) > len(set().union(*paths))  # such as a model and its moving average
        for name, model in self._models:
            items = inventory.of_model(model, list(self._probes.devices.optimizers))
            yield from (item._replace(path=f"{name}.{item.path}") if alike else item for item in items)
        wrappers = [inventory.unwrapped(module) is not module for module, _, _ in self._calls]
        for call in self._calls[: [*wrappers, False].index(False) + 1]:  # DDP passes on copies of its inputs
            yield from inventory.of_inputs(*call)
        for module, _, _ in self._calls[-1:]:  # a layer that belongs to no model
            yield from (Item(f"{type(module).__name__}.{name}", "stray", p) for name, p in module.named_parameters())
        for frame, line in reversed(self._users):
            yield from (Item(name, "value", tensor) for name, tensor in Mentions(frame, line).tensors())

    def describe(self, tensor: Any) -> ev.Suspect:
        storage = origins.storage(tensor)
        items = list(self._items())
        item = next((item for item in items if item.tensor is tensor), None)
        item = item or next((item for item in items if origins.storage(item.tensor) is storage), None)
        origin = origins.origin_of(tensor)
        if item is None and origin is not None:  # computed from an input, which passed its origin on
            item = next((i for i in items if i.role == "input" and origins.origin_of(i.tensor) is origin), None)
        item = item or Item("", "value", tensor)
        if item.role == "optimizer":
            made = self._probes.devices.optimizers.items()
            origin = next(
                (at for o, at in made if any(tensor is t for s in o.state.values() for t in s.values())), origin
            )
        how: origins.How = origin.how if origin else "made"
        stack = self._recorder.stack(origin.positions) if origin else ()
        if item.role in ("attribute", "unregistered") or not stack:
            stack = self._assignment(item) or stack
        wrapped_on = ""
        for ddp in list(self._probes.models.ddps):
            if any(tensor is p or origins.storage(p) is storage for p in ddp.module.parameters()):
                wrapped_on = str(ddp.device)
        return ev.Suspect(item.path, item.role, str(tensor.device), how, stack, wrapped_on)

    def _assignment(self, item: Item) -> ev.Stack:
        """Where the source gives the tensor its name."""
        if item.role in ("attribute", "unregistered"):
            target = f"self.{inventory.attribute_of(item.path)}"
            owners = (m for _, model in self._models for m in model.modules() if target[5:] in vars(m))
            for code in (getattr(type(owner).__init__, "__code__", None) for owner in owners):
                if code and (line := syntax.assignment(source_of(code.co_filename), target, code.co_firstlineno)):
                    return self._stack(code.co_filename, line, code.co_name)
            return ()
        for frame, failing in reversed(self._users):
            code, source = frame.f_code, source_of(frame.f_code.co_filename)
            for name, tensor in Mentions(frame, failing).tensors():
                variable = re.split(r"[.\[]", name)[0]
                if tensor is item.tensor and (line := syntax.assignment(source, variable, failing, before=True)):
                    return self._stack(code.co_filename, line, code.co_name)
        return ()

    def _stack(self, filename: str, line: int, function: str) -> ev.Stack:
        return ev.user_frames(self._recorder.stack([(filename, line, function)]))
