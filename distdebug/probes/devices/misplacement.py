"""After a device error, works out which tensor was in the wrong place and how it got there.

Real CUDA's error names only the devices, so the tensors are found from the traceback's frames.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distdebug.probes import inventory, origins
from distdebug.probes.base import Context, Probe
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.devices.placement import Placement
from distdebug.probes.expressions import Expression
from distdebug.probes.frames import entries, source_of, user_variables, variables
from distdebug.probes.inventory import Item
from distdebug.probes.training.parameters import Parameters
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev
from distdebug.text import syntax

_DEVICE_ERROR = re.compile(
    r"to be on the same device|must be on the same device|and weight type .* should be the same|"
    r"indices should be either on cpu|is not on the expected device|are not at the same device|"
    r"input module must be on the same type of devices"
)


class Misplacements(Probe):
    name = "device errors"

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        if isinstance(exception, (RuntimeError, ValueError)) and _DEVICE_ERROR.search(error.message):
            error.misplacement = _DeviceError(exception, self.context).explain()


class _DeviceError:
    def __init__(self, exception: BaseException, context: Context) -> None:
        self._exception = exception
        self._context = context
        self._recorder = context.recorder
        self._optimizers = context.get(Parameters).optimizers
        self._trace = entries(exception)
        self._users = [Expression(it) for it in self._trace if self._recorder.files.is_users_frame(it.tb_frame)]
        calls = (variables(it.tb_frame) for it in self._trace if it.tb_frame.f_code.co_name == "_call_impl")
        self._calls = [(names["self"], names.get("args", ()), names.get("kwargs", {})) for names in calls]
        """The modules that were running, outermost first, with their arguments."""
        models = context.get(Placement).models(user_variables(exception, self._recorder.files))
        self._models = inventory.largest([*models, *(("", call[0]) for call in self._calls[:1])])

    def explain(self) -> ev.Misplacement | None:
        operands, own = list(getattr(self._exception, "operands", ())) or self._operands(), self._context.get(Gpus).own
        if len({str(tensor.device) for tensor in operands}) > 1:
            # The CPU is the odd one out if it is there; then another rank's GPU; then data, before weights.
            tensor = min(operands, key=lambda t: (not t.is_cpu, str(t.device) == own, isinstance(t, nn.Parameter)))
            odd, other = self._describe(tensor), next(each for each in operands if each.device != tensor.device)
        elif operands and not operands[0].is_cpu and (temporary := self._made_on_the_line()):
            odd, other = temporary, operands[0]
        else:
            return None
        return ev.Misplacement(odd, self._describe(other), own, *self._running_module())

    def _running_module(self) -> tuple[str, str]:
        """Return the name of the model that was running, and the path of its innermost module."""
        for module, _, _ in reversed(self._calls):
            for name, model in self._models:
                for path, part in unwrapped(model).named_modules():
                    if part is module:
                        return name or type(model).__name__, plain_path(path)
        return "", ""

    def _operands(self) -> list[Any]:
        """Return the tensors that the failing expression names, or else those of the library call around it."""
        for entry in reversed(self._trace[-2:]):
            named = [tensor for _, tensor in Expression(entry).tensors()]
            tensors = [tensor for tensor in named if not tensor.is_meta and (tensor.dim() or not tensor.is_cpu)]
            if len({tensor.device for tensor in tensors}) > 1:
                return tensors
        files = " ".join(entry.tb_frame.f_code.co_filename for entry in self._trace)
        if "torch/optim" in files or ("nn/parallel" in files and not self._calls):  # these work on the whole model
            return [it.tensor for it in self._items() if it.role in ("parameter", "optimizer") and it.tensor.dim()]
        return tensors

    def _made_on_the_line(self) -> ev.Operand | None:
        """The odd tensor was a temporary, which is gone. A call of a factory with no device gives it away."""
        for expression in self._users[-1:]:
            moved = {it.value for it in expression.nodes if isinstance(it, ast.Attribute) and it.attr in ("to", "cuda")}
            for call in (node for node in expression.nodes if isinstance(node, ast.Call) and node not in moved):
                if _is_factory(expression.value(call.func)) and not any(
                    it.arg in ("device", None) for it in call.keywords
                ):
                    return ev.Operand(
                        ast.unparse(call), "value", "cpu", "made", self._line(expression.frame.f_code, expression.line)
                    )
        return None

    def _items(self) -> Iterator[Item]:
        paths = [{path for path, _ in unwrapped(model).named_parameters()} for _, model in self._models]
        alike = sum(map(len, paths)) > len(set().union(*paths))  # such as a model and its moving average
        for name, model in self._models:
            items = inventory.of_model(model, list(self._optimizers))
            yield from (item._replace(path=f"{name}.{item.path}") if alike else item for item in items)
        wrappers = [unwrapped(module) is not module for module, _, _ in self._calls]
        for call in self._calls[: [*wrappers, False].index(False) + 1]:  # DDP passes on copies of its inputs
            yield from inventory.of_inputs(*call)
        for module, _, _ in self._calls[-1:]:  # a layer that belongs to no model
            yield from (Item(f"{type(module).__name__}.{name}", "stray", p) for name, p in module.named_parameters())
        for expression in reversed(self._users):
            yield from (Item(name, "value", tensor) for name, tensor in expression.tensors())

    def _describe(self, tensor: Any) -> ev.Operand:
        storage, origin, items = origins.storage(tensor), origins.origin_of(tensor), list(self._items())
        item = next((item for item in items if item.tensor is tensor), None)
        item = item or next((item for item in items if origins.storage(item.tensor) is storage), None)
        if item is None and origin is not None:  # computed from an input, which passed its origin on
            item = next((it for it in items if it.role == "input" and origins.origin_of(it.tensor) is origin), None)
        item = item or Item("", "value", tensor)
        if item.role == "optimizer":
            states = (
                (at, t) for it, at in self._optimizers.items() for state in it.state.values() for t in state.values()
            )
            origin = next((at for at, each in states if each is tensor), origin)
        stack = self._recorder.stack(origin.positions) if origin else ()
        if item.role in ("attribute", "unregistered"):
            stack = self._attribute_assignment(item) or stack
        wrapped = self._context.models.wrapped.items()
        wrapped_on = next((on for it, on in wrapped if storage in map(origins.storage, it.parameters())), "")
        how = origin.how if origin else "made"
        return ev.Operand(item.path, item.role, str(tensor.device), how, stack or self._assignment(item), wrapped_on)

    def _attribute_assignment(self, item: Item) -> ev.Stack:
        """Return the line of the module's constructor that sets an attribute."""
        name = item.path.partition("[")[0].rpartition(".")[2]
        owners = (module for _, model in self._models for module in model.modules() if name in vars(module))
        for code in filter(None, (getattr(type(owner).__init__, "__code__", None) for owner in owners)):
            for node in syntax.writes(source_of(code.co_filename), code.co_firstlineno):
                if getattr(node, "attr", None) == name:
                    return self._line(code, node.lineno)
        return ()

    def _assignment(self, item: Item) -> ev.Stack:
        """Return the line that last assigned the variable by which the failing code reaches a tensor."""
        for expression in reversed(self._users):
            code = expression.frame.f_code
            for name in (re.split(r"[.\[]", name)[0] for name, tensor in expression.tensors() if tensor is item.tensor):
                if line := syntax.assignment_before(source_of(code.co_filename), name, expression.line):
                    return self._line(code, line)
        return ()

    def _line(self, code: Any, line: int) -> ev.Stack:
        return ev.user_frames(self._recorder.stack([(code.co_filename, line, code.co_name)]))


def _is_factory(function: Any) -> bool:
    """Whether a function of torch's makes a tensor from no other, and so on the CPU unless it is given a device."""
    name = getattr(function, "__name__", "")
    if function is None or getattr(torch, name, None) is not function:
        return False
    if name in ("tensor", "as_tensor", "from_numpy") or name.endswith("Tensor"):
        return True
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return any("Device? device" in text and "(Tensor" not in text for text in map(str, schemas))
