"""After a device error, works out which tensor was in the wrong place and how it got there.

Real CUDA's error names only the devices, so the tensors are found from the traceback's frames.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distdebug.probes import inventory, origins
from distdebug.probes.base import Context, Probe
from distdebug.probes.devices import assignments
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.devices.placement import Placement
from distdebug.probes.expressions import Expression
from distdebug.probes.frames import entries, source_of, user_variables, variables
from distdebug.probes.inventory import Item
from distdebug.probes.training.parameters import Parameters
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev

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
        self._variables = user_variables(exception, self._recorder.files)
        models = context.get(Placement).models(self._variables)
        self._models = inventory.largest([*models, *(("", call[0]) for call in self._calls[:1])])

    def explain(self) -> ev.Misplacement | None:
        operands, own = list(getattr(self._exception, "operands", ())) or self._operands(), self._context.get(Gpus).own
        if len({str(tensor.device) for tensor in operands}) > 1:
            # The CPU is the odd one out if it is there; then another rank's GPU; then data, before weights.
            tensor = min(operands, key=lambda t: (not t.is_cpu, str(t.device) == own, isinstance(t, nn.Parameter)))
            (odd, entry), other = self._describe(tensor), next(it for it in operands if it.device != tensor.device)
        elif operands and not operands[0].is_cpu and (temporary := self._made_on_the_line()):
            odd, entry, other = temporary, ev.Entry(temporary.name, "value", "cpu", "", ()), operands[0]
        else:
            return None
        met, met_entry = self._describe(other)
        self._context.get(Placement).blame(entry, met_entry, self._variables)
        return ev.Misplacement(odd, met, own, *self._running_module())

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
                        ast.unparse(call), "value", "cpu", "made", self._line(expression, expression.line)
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

    def _describe(self, tensor: Any) -> tuple[ev.Operand, ev.Entry]:
        storage, item = origins.storage(tensor), self._item_of(tensor)
        origin = origins.origin_of(item.tensor)
        if item.role == "optimizer":
            states = (
                (at, t)
                for it, at in self._optimizers.items()
                for state in filter(None, it.state.values())
                for t in state.values()
            )
            origin = next((at for at, each in states if each is tensor), origin)
        wrapped = self._context.models.wrapped.items()
        wrapped_on = next((on for it, on in wrapped if storage in map(origins.storage, it.parameters())), "")
        how, positions, via, source = origin or origins.Origin("made", ())
        assigned = self._attribute_assignment(item) if item.role in ("attribute", "unregistered") else ()
        if not positions and not assigned:
            assigned = self._assignment(item)
        stack, device = self._recorder.stack(positions), str(tensor.device)
        operand = ev.Operand(item.path, item.role, device, how, stack, wrapped_on, via, bool(source), assigned)
        return operand, item.entry()

    def _item_of(self, tensor: Any) -> Item:
        """Name a tensor, or else one that it is a view of, or else the input that it was computed from."""
        storage, origin, items = origins.storage(tensor), origins.origin_of(tensor), list(self._items())
        source = origin.source if origin else None
        inputs = ((it, origins.origin_of(it.tensor)) for it in items if source and it.role == "input")
        candidates = (
            *(item for item in items if item.tensor is tensor),
            *(item for item in items if origins.storage(item.tensor) is storage),
            *(item for item, theirs in inputs if theirs and (theirs.source or theirs) is source),
        )
        return candidates[0] if candidates else Item("", "value", tensor)

    def _attribute_assignment(self, item: Item) -> ev.Stack:
        """Return the line that sets an attribute, from the files of its module's methods and of the traceback."""
        name = item.path.partition("[")[0].rpartition(".")[2]
        owners = (type(module) for _, model in self._models for module in model.modules() if name in vars(module))
        methods = (member for owner in owners for kind in owner.__mro__ for member in vars(kind).values())
        codes = [*(it.__code__ for it in methods if inspect.isfunction(it)), *(it.frame.f_code for it in self._users)]
        files = filter(self._recorder.files.is_users, {code.co_filename for code in codes})
        found = assignments.of_attribute({file: source_of(file) for file in files}, name)
        return self._recorder.stack([(*found, "")]) if found else ()

    def _assignment(self, item: Item) -> ev.Stack:
        """Return the line that assigned the variable by which the failing code reaches a tensor."""
        for expression in reversed(self._users):
            source = source_of(expression.frame.f_code.co_filename)
            for name in (name for name, tensor in expression.tensors() if tensor is item.tensor):
                if line := assignments.of_variable(source, name, expression.line):
                    return self._line(expression, line)
        return ()

    def _line(self, expression: Expression, line: int) -> ev.Stack:
        code = expression.frame.f_code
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
