"""Reads from a loss's autograd graph what it was divided by, which is where most scaling mistakes are."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Real
from typing import Any

import torch

from distdebug.probes.tensors import unobserved
from distdebug.rank.verify.slots import local
from distdebug.recording.events import Frame
from distdebug.recording.traces import Loss, Number

_MEAN, _SUM = 1, 2
"""ATen's numbers for `reduction`."""
_MOST_NODES = 64
_LINE, _CONSTANT = "distdebug line", "distdebug constant"
ARITHMETIC = ("__mul__", "__rmul__", "__imul__", "__truediv__", "__itruediv__", "mul", "mul_", "div", "div_", "mean")
"""The methods of Tensor whose lines `describe` wants to know."""


def is_scalar_loss(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None and value.numel() == 1


def tag(loss: Any, line: Frame | None, operands: Iterable[Any]) -> None:
    """Autograd keeps neither the line, nor whether it was given a Python number or a tensor."""
    loss.grad_fn.metadata.update({_LINE: line, _CONSTANT: any(isinstance(each, Real) for each in operands)})


def describe(loss: Any, backward: Frame | None, line: Frame | None) -> Loss:
    is_scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
    found = Loss(backward, line, _number(loss) if is_scalar else math.nan, [], [], "", False, None, 0)
    factor, is_chain, reductions = 1.0, True, 0
    for node in islice(_scalar_nodes(loss.grad_fn, loss.output_nr) if is_scalar else (), _MOST_NODES):
        name = node.name()
        if name.startswith(("Div", "Mul")):
            other = node._saved_other
            is_constant = not isinstance(other, torch.Tensor) or node.metadata.get(_CONSTANT)
            if is_constant and other is not None and (number := _number(other)):
                factor *= number if name.startswith("Mul") else 1 / number
                found.scalings.append(Number(number, node.metadata.get(_LINE)))
            else:
                is_chain = False
                found.counts += [Number(_number(other), node.metadata.get(_LINE))] if name.startswith("Div") else []
        elif reduction := _reduction(node):
            reductions += 1
            _add_reduction(found, node, reduction)
        elif not name.startswith(("ToCopy", "View", "Clone", "Alias", "_DDPSink")):
            is_chain = False
    found.factor = factor if is_chain and reductions == 1 else None
    return found


def _scalar_nodes(node: Any, output: int) -> Iterator[Any]:
    """Yield the nodes that made the loss from other scalars, and those that made these scalars."""
    if node is not None and math.prod(node._input_metadata[output].shape) == 1:
        yield node
        for earlier in () if _reduction(node) else node.next_functions:
            yield from _scalar_nodes(*earlier)


def _reduction(node: Any) -> int:
    name = node.name()
    return (
        _MEAN if name.startswith("Mean") else _SUM if name.startswith("Sum") else getattr(node, "_saved_reduction", 0)
    )


def _add_reduction(found: Loss, node: Any, reduction: int) -> None:
    if hasattr(node, "_saved_total_weight"):  # cross_entropy and nll_loss
        terms = _number(node._saved_total_weight)
        has_weights = node._saved_weight is not None
        found.over = "class weights" if has_weights else "tokens" if terms != node._saved_target.numel() else found.over
    else:
        source, index = node.next_functions[0]
        terms = math.prod(source._input_metadata[index].shape) if source else 0
    if reduction == _MEAN:
        found.counts.append(Number(terms, node.metadata.get(_LINE)))
    else:
        found.summed, found.elements = True, int(terms)


def _number(value: Any) -> float:
    tensor = local(value)
    with unobserved():
        return float(tensor)
