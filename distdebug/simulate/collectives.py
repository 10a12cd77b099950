"""The collectives that NCCL has and gloo lacks, made from those that gloo has.

These kernels lie below the probes, which record the op that the program issued.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from distdebug.probes.c10d.groups import device_types
from distdebug.probes.frames import outwards, variables
from distdebug.probes.patches import Patches
from distdebug.probes.tensors import unobserved
from distdebug.simulate.gpus import CPU, GPUS, REAL_CPU, device_of, tensors_in

NCCL_GROUPS: set[str] = set()
"""The names of the groups that were asked to use NCCL."""
_Op = dist.ReduceOp.RedOpType
# Taken before the probes watch these methods, which they report as ops that they cannot see.
_ALL_REDUCE = torch._C._distributed_c10d.Backend.allreduce
_ALL_TO_ALL = torch._C._distributed_c10d.Backend.alltoall_base
_CUDA_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CUDA)
Arguments = dict[str, Any]


def install(patches: Patches) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.callback(library._destroy)
    kernels = {
        **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), _reduce),
        **dict.fromkeys(("_reduce_scatter_base_", "reduce_scatter_"), _reduce_scatter),
        "allgather_": _all_gather,
        "alltoall_": _all_to_all,
        **dict.fromkeys(("_allgather_base_", "alltoall_base_", "broadcast_"), lambda _given, gloo: gloo()),
    }
    for name, kernel in kernels.items():
        op = getattr(torch.ops.c10d, name).default
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any kernel that replaces another
            library.impl(name, partial(_run, op, torch.library.get_kernel(op, "CPU"), kernel), "CPU", with_keyset=True)


def _run(op: Any, cpu_kernel: Any, kernel: Callable[..., Any], keyset: Any, *args: Any) -> Any:
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    on_gpu = GPUS.thread.in_gpu_operator or any(device_of(tensor) != CPU for tensor in tensors_in(*args))
    group = _group(given)
    # call_boxed holds the GIL while it waits for gloo's queue, which gloo's threads lock while they wait for the GIL.
    # redispatch releases it, and the op's CUDA kernel only passes the tensors to the group's backend for CUDA.
    serves_cuda = any(device.type == "cuda" for device in device_types(group))
    gloo = partial(op.redispatch, _CUDA_KERNEL) if serves_cuda else partial(cpu_kernel.call_boxed, keyset)
    if not on_gpu or group.group_name not in NCCL_GROUPS:
        return gloo(*args)
    with unobserved():
        if "reduce_op" not in given:
            given = tree_map_only(torch.Tensor, _as_bytes_if_unknown, given)
        work = kernel(given, lambda **changes: gloo(*(given | changes).values()))
    if isinstance(work, dist.Work):
        return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()
    return work


def _as_bytes_if_unknown(tensor: Any) -> Any:
    """gloo refuses the 8-bit floats, even where it would only copy them."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _group(given: Arguments) -> Any:
    return dist.ProcessGroup.unbox(given["process_group"])


def _then(work: Any, finish: Callable[[], Any]) -> Any:
    """Call `finish` when an op completes. gloo runs a future's callbacks before it ends a wait for the op."""

    def callback(_future: Any) -> None:
        with unobserved(), torch.inference_mode():  # gloo's thread may write to inference tensors
            finish()

    work.get_future().add_done_callback(callback)
    return work


def _after_sum(given: Arguments, dtype: Any) -> Callable[[Any], Any] | None:
    """For a reduction that gloo lacks, return what turns a sum into it, in place."""
    kind = _Op(given["reduce_op"].op())
    if kind == _Op.PREMUL_SUM:  # a kernel is not shown the factor, but torch.distributed's function still has it
        caller = next(frame for frame in outwards(sys._getframe()) if frame.f_code.co_filename.endswith("_c10d.py"))
        return methodcaller("mul_", variables(caller)["opts"].reduceOp.__getstate__()[1])
    if kind == _Op.AVG and not (dtype.is_floating_point or dtype.is_complex):
        return methodcaller("div_", _group(given).size(), rounding_mode="trunc")
    if kind == _Op.SUM and dtype == torch.bool:  # gloo adds up the bytes
        return lambda tensor: tensor.view(torch.uint8).clamp_(max=1)
    return None


def _reduce(given: Arguments, gloo: Callable[..., Any]) -> Any:
    finish = _after_sum(given, given["tensors"][0].dtype)
    if finish is None:
        return gloo()
    result = gloo(reduce_op=torch.classes.c10d.ReduceOp())  # which is a sum
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    _then(work, lambda: [finish(tensor) for tensor in given["tensors"]])
    return result


def _reduce_scatter(given: Arguments, gloo: Callable[..., Any]) -> Any:
    [output, *parts], group = tensors_in(*given.values()), _group(given)
    finish = _after_sum(given, output.dtype)
    if finish is None and _are_alike(parts):
        return gloo()
    whole, options = _joined(parts), dist.AllreduceOptions()
    own = whole.split([part.numel() for part in parts] if len(parts) > 1 else output.numel())[group.rank()]
    own = own.view_as(output)
    options.reduceOp = dist.ReduceOp(_Op.SUM if finish else _Op(given["reduce_op"].op()))
    work = _ALL_REDUCE(group._get_backend(REAL_CPU), [whole], options)
    return _then(work, lambda: [finish and finish(own), output.copy_(own)])


def _all_gather(given: Arguments, gloo: Callable[..., Any]) -> Any:
    outputs, own, group = given["output_tensors"][0], given["input_tensors"][0], _group(given)
    is_wrong = len(outputs) != group.size() or outputs[group.rank()].numel() != own.numel()
    if is_wrong or _are_alike([own, *outputs]) or any(output.dtype != own.dtype for output in outputs):
        return gloo()
    return _exchange(group, outputs, [own] * len(outputs))


def _all_to_all(given: Arguments, _gloo: Callable[..., Any]) -> Any:
    # Even if this rank's parts are alike, a peer's may not be, and all ranks have to use one gloo op.
    return _exchange(_group(given), given["output_tensors"], given["input_tensors"])


def _exchange(group: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """Send `inputs[n]` to rank n and receive `outputs[n]` from it, whatever their sizes."""
    expected, sent = ([tensor.numel() for tensor in tensors] for tensors in (outputs, inputs))
    received = _joined(outputs)
    work = _ALL_TO_ALL(group._get_backend(REAL_CPU), received, _joined(inputs), expected, sent, dist.AllToAllOptions())
    pairs = list(zip(outputs, received.split(expected), strict=True))
    return _then(work, lambda: [output.copy_(part.view_as(output)) for output, part in pairs])


def _are_alike(tensors: Sequence[Any]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def _joined(tensors: Sequence[Any]) -> Any:
    return torch.cat([tensor.flatten() for tensor in tensors])
