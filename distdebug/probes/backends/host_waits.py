"""Tells from a frame that stands still whether its thread is waiting for a GPU."""

import ast
from types import BuiltinFunctionType, FrameType
from typing import Literal

import torch

from distdebug.probes.expressions import Expression

# These frames call C++ that copies from a GPU or waits for one.
_NATIVE = (
    "torch/cuda/streams.py",
    "torch/_tensor_str.py",
    "torch/_tensor.py",
    "torch/storage.py",
    "torch/autograd/graph.py",
    "torch/nn/parallel/distributed.py",
    "torch/distributed/utils.py",
)
_READS = {"item", "cpu", "synchronize"}


def waits_for(frame: FrameType) -> Literal["device", "stream", ""]:
    """Return whether a frame waits for all of a GPU's work, for one stream, or for something else.

    A call on a CUDA tensor returns in microseconds, unless it copies to the host or the GPU's queue is full. So a
    thread that stays in one is waiting for its stream.
    """
    code = frame.f_code
    if code.co_name == "synchronize" and code.co_filename.endswith(("cuda/__init__.py", "accelerator/__init__.py")):
        return "device"
    if code.co_filename.endswith(_NATIVE):
        return "stream"
    expression = Expression(frame)
    uses_gpu = any(tensor.is_cuda for _, tensor in expression.tensors())
    if not isinstance(expression.node, ast.Call):  # an operator, an index, or the test of an `if`
        return "stream" if uses_gpu else ""
    function, method = expression.value(expression.node.func), getattr(expression.node.func, "attr", "")
    if function is None and hasattr(torch.Tensor, method):
        return "stream" if uses_gpu or method in _READS or _moves_to_gpu(expression, method) else ""
    of_torch = isinstance(function, BuiltinFunctionType) and (function.__module__ or "").startswith("torch")
    converts = any(function is each for each in (float, int, bool))
    return "stream" if (uses_gpu and (of_torch or converts)) or (of_torch and _moves_to_gpu(expression, "")) else ""


def _moves_to_gpu(expression: Expression, method: str) -> bool:
    """A copy from pageable memory waits for the stream too."""
    values = (
        getattr(node, "value", None) if isinstance(node, ast.Constant) else expression.value(node)
        for node in expression.nodes
    )
    return method == "cuda" or any(isinstance(it, (str, torch.device)) and str(it).startswith("cuda") for it in values)
