"""Traces an exception to the parallelism that caused it, from the frames that it passed through."""

import ast
import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distdebug.probes import inventory, origins
from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.expressions import Expression
from distdebug.probes.frames import entries, user_variables, variables
from distdebug.probes.tensors import dtype_name, tensor_text
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev
from distdebug.recording.sources import Position

_RESHAPE = re.compile(r"shape '\[([-\d, ]+)\]' is invalid for input of size (\d+)")
_UNFLATTEN = re.compile(r"Provided sizes \[([-\d, ]+)\] don't multiply up to the size of dim \S+ \((\d+)\)")
_WIDTHS = re.compile(r"cannot be multiplied|must match the size|normalized_shape|split_with_sizes|Shape mismatch")
_MIXED = re.compile(r"(\S+?):? got mixed torch.Tensor and DTensor")
_DTYPE_NAMES = {
    torch.float32: r"\b(float|float32|FloatTensor)\b",
    torch.bfloat16: r"bfloat16",
    torch.float16: r"half|\bfloat16",
}


class _Scene:
    """An exception's frames, and the modules that were running when it was raised."""

    def __init__(self, exception: BaseException, error: ev.Error, context: Context) -> None:
        self._context, self._outer = context, exception
        # A pipeline stage wraps what its model raises.
        self.entries = entries(exception.__cause__ or exception)
        self.message = (error.cause if error.cause and error.explicit_cause else error).message

    @cached_property
    def modules(self) -> list[Any]:
        """Innermost first."""
        owners = (variables(entry.tb_frame).get("self") for entry in reversed(self.entries))
        return list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())

    @cached_property
    def read(self) -> dict[int, str]:
        """The tensors that the user's innermost expression names, by their ids."""
        users = [entry for entry in self.entries if self._context.recorder.files.is_users_frame(entry.tb_frame)]
        return {id(tensor): text for entry in users[-1:] for text, tensor in Expression(entry).tensors()}

    def variables_of(self, function: str) -> dict[str, Any]:
        frames = (entry.tb_frame for entry in reversed(self.entries) if entry.tb_frame.f_code.co_name == function)
        return next(map(variables, frames), {})

    def tensors_of_models(self) -> Iterator[inventory.Item]:
        """Yield the tensors of the outermost running module, or else of the models in the user's variables."""
        values = user_variables(self._outer, self._context.recorder.files).values()
        called = [module for module, _ in self._context.models.called()]
        for model in self.modules[-1:] or [*called, *(value for value in values if isinstance(value, nn.Module))]:
            yield from inventory.of_model(model)


class ColumnSplits(Probe):
    name = "tensor parallelism"
    module = "torch.distributed.tensor.parallel"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._layers = WeakIdMap[tuple[int, tuple[Position, ...]]]()
        """The layers that return only their own columns, each with the number of ranks and the plan's stack."""

    def install(self) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel

        self.observe(ColwiseParallel, "_apply", self._apply)

    def _apply(self, style: Any, module: Any, device_mesh: Any) -> Observation:
        if style.use_local_output and style.output_layouts[0].is_shard() and device_mesh.size() > 1:
            self._layers[module] = device_mesh.size(), origins.here("made", self.recorder.files).positions
        yield None

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        scene = _Scene(exception, error, self.context)
        # The nearest layer is the likeliest: one of the innermost module that has any.
        for module in scene.modules if self._layers else ():
            for layer in filter(self._layers.__contains__, module.modules()):
                parts, positions = self._layers[layer]
                width = layer.embedding_dim if isinstance(layer, nn.Embedding) else layer.out_features
                if found := _misuse(scene.message, width, parts):
                    path = self.context.models.place_of(layer)[1]
                    error.parallelism = ev.SplitOutput(path, width, parts, *found, self.recorder.stack(positions))
                    return


def _misuse(message: str, width: int, parts: int) -> tuple[bool, bool] | None:
    """If the sizes in an error fit a layer's split output, say whether it was reshaped, and whether unevenly."""
    if match := _RESHAPE.search(message) or _UNFLATTEN.search(message):
        sizes, held = [int(size) for size in match[1].split(",")], int(match[2])
        wanted = abs(math.prod(sizes))
        fits = wanted and (held * parts % wanted == 0 if -1 in sizes else held * parts == wanted)
        # `view(batch, length, -1, head_width)` asks for no more than the rank has, but needs whole heads.
        uneven = sizes[-2:-1] == [-1] and sizes[-1] > 0 and width // parts % sizes[-1] != 0
        return (True, uneven) if fits and held * parts % width == 0 else None
    numbers = set(map(int, re.findall(r"\d+", message)))
    return (False, False) if _WIDTHS.search(message) and width // parts in numbers and width in numbers else None


class RowSplits(Probe):
    name = "row parallelism"
    module = "torch.distributed.tensor.parallel"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._layers = WeakIdMap[tuple[int, tuple[Position, ...]]]()
        """The layers that take only their own features, each with the number of ranks and the plan's stack."""

    def install(self) -> None:
        from torch.distributed.tensor.parallel import RowwiseParallel

        self.observe(RowwiseParallel, "_apply", self._apply)

    def _apply(self, style: Any, module: Any, device_mesh: Any) -> Observation:
        if isinstance(module, nn.Linear) and style.input_layouts[0].is_shard() and device_mesh.size() > 1:
            self._layers[module] = device_mesh.size(), origins.here("made", self.recorder.files).positions
        yield None

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        # DTensor raises from an error of its own, whose frames do not reach the layer.
        passed = [*entries(exception), *entries(exception.__cause__ or exception)] if self._layers else []
        for names in (variables(entry.tb_frame) for entry in passed):
            layer, given = names.get("self"), names.get("input")
            if isinstance(layer, nn.Linear) and layer in self._layers and isinstance(given, torch.Tensor):
                parts, positions = self._layers[layer]
                if given.shape[-1:] == (layer.in_features * parts,):
                    path = self.context.models.place_of(layer)[1]
                    error.parallelism = ev.WholeInput(path, layer.in_features, parts, self.recorder.stack(positions))


class MixedPrecision(Probe):
    name = "mixed precision"
    module = "torch.distributed.fsdp"

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        scene = _Scene(exception, error, self.context)
        dtype = next(filter(None, map(_param_dtype, scene.modules)), torch.float32)
        patterns = {_DTYPE_NAMES[torch.float32], _DTYPE_NAMES.get(dtype, "")} - {""}
        if len(patterns) < 2 or not all(re.search(pattern, scene.message, re.IGNORECASE) for pattern in patterns):
            return
        kept = (it for it in scene.tensors_of_models() if it.role in ("buffer", "attribute"))
        wide = {id(it.tensor): it for it in kept if it.tensor.dtype == torch.float32}
        read = [*scene.read, *map(id, scene.variables_of("batch_norm").values())]
        # A float32 tensor promotes what it is added to, so the operator that fails may come later than its use.
        owners = (module for module in scene.modules if not isinstance(module, nn.modules.batchnorm._NormBase))
        near = (id(it.tensor) for module in owners for it in inventory.of_model(module) if "running_" not in it.path)
        item = next((wide[key] for key in (*read, *near) if key in wide), None)
        name, role = (item.path, item.role) if item else ("", "value")
        error.parallelism = ev.UncastTensor(name, role, dtype_name(dtype), bool(item and id(item.tensor) in read))


def _param_dtype(module: Any) -> Any:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if isinstance(module, FSDPModule):
        return module._get_fsdp_state()._mp_policy.param_dtype
    return module.mixed_precision.param_dtype if isinstance(module, FullyShardedDataParallel) else None


class DTensorOperands(Probe):
    name = "DTensor operands"
    module = "torch.distributed.tensor"

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        from torch.distributed.tensor import DTensor

        scene = _Scene(exception, error, self.context)
        if not (match := _MIXED.match(scene.message)):
            return
        operands = next(filter(None, (list(_operands(Expression(entry))) for entry in reversed(scene.entries))), [])
        # A tensor of one element counts as replicated.
        plain = next((it for it in operands if not isinstance(it[1], DTensor) and it[1].numel() != 1), ("", None))
        other = next((it for it in operands if isinstance(it[1], DTensor)), ("", None))
        items = {id(item.tensor): item for item in scene.tensors_of_models()}

        def name(text: str, tensor: Any) -> str:
            if id(tensor) in items:
                return f"`{items[id(tensor)].path}`"
            return f"`{scene.read[id(tensor)]}`" if id(tensor) in scene.read else text and tensor_text(tensor)

        role = items[id(plain[1])].role if id(plain[1]) in items else "value"
        placements = ", ".join(map(repr, getattr(other[1], "placements", ())))
        error.parallelism = ev.MixedTensors(match[1], name(*plain), role, name(*other), placements)


def _operands(expression: Expression) -> Iterator[tuple[str, Any]]:
    """Yield the tensors that an operator or a call is given, or slices of, but not those of a nested call."""
    node = expression.nodes[0] if expression.nodes else ast.Pass()
    nodes = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        nodes = [getattr(node.func, "value", node.func), *node.args, *(keyword.value for keyword in node.keywords)]
    for each in (part for node in nodes for part in getattr(node, "elts", [node])):
        while isinstance(each, ast.Subscript) and expression.value(each) is None:
            each = each.value
        yield from inventory.leaves(expression.value(each), ast.unparse(each), (torch.Tensor,))


class GroupRanks(Probe):
    name = "group ranks"

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        scene = _Scene(exception, error, self.context)
        last = scene.entries[-1].tb_frame if scene.entries else None
        if last is None or last.f_code not in (dist.get_group_rank.__code__, dist.get_global_rank.__code__):
            return
        names, as_global = variables(last), last.f_code is dist.get_group_rank.__code__
        given = names["global_rank" if as_global else "group_rank"]
        if isinstance(given, int) and (members := dist.distributed_c10d._world.pg_group_ranks.get(names["group"])):
            error.parallelism = ev.RankOutsideGroup(given, tuple(members), as_global)
