"""CUDA's rules for operators: which devices may meet in one, and where its result lands."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distdebug.probes import origins
from distdebug.simulate.gpus import CPU, GPUS, REAL_CPU, Calling, allocation, as_device, device_of, tensors_in

aten = torch.ops.aten

# These take tensors on any devices, and their results belong with the first argument.
_ACROSS_DEVICES = {
    aten.copy_,
    aten._foreach_copy_,
    aten.set_,
    aten.is_same_size,
    aten._has_compatible_shallow_copy_type,
    aten._ctc_loss,
    aten._pack_padded_sequence,
    aten.tensor_split,
}
_WHOLE_TENSOR_COLLECTIVES = {torch.ops.c10d._allgather_base_.default, torch.ops.c10d._reduce_scatter_base_.default}

# The next two tables go by an operator's name without its in-place underscore. tests/support/placement_rules.py
# checks them against torch's CUDA build.

# Arguments that may be on any device, because torch moves them or reads them on the host.
_ANYWHERE = {
    **dict.fromkeys(("fill", "index_fill"), ("value",)),
    **dict.fromkeys(("index_put", "_index_put_impl"), ("indices",)),
    **dict.fromkeys(("slice_scatter", "select_scatter"), ("src",)),
    **dict.fromkeys(("linspace", "logspace"), ("start", "end")),
    "bernoulli": ("p",),
    "resize_as": ("the_template",),
}
# A pointwise operator takes a 0-dim CPU tensor as a number, and others refuse it. These differ: they take one for
# exactly the arguments listed.
_CPU_SCALARS = {
    **dict.fromkeys(("addcdiv", "clamp", "clamp_max", "clamp_min", "equal", "logaddexp", "nextafter"), ()),
    **dict.fromkeys(("allclose", "dist", "floor_divide", "rsub"), ("self", "other")),
    "addcmul": ("tensor2",),
    "binary_cross_entropy_with_logits": ("self", "weight", "pos_weight"),
    "lerp": ("weight",),
    "masked_fill": ("value",),
}


class DeviceMismatch(RuntimeError):
    operands: Sequence[Any] = ()
    """The operator's tensors, which real CUDA's error does not give."""


# Programs and findings see it under the name that CUDA's error has.
DeviceMismatch.__name__ = DeviceMismatch.__qualname__ = "RuntimeError"


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, so torch's guard against that would only cost time

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if hasattr(kind, "__tensor_flatten__"):
                return NotImplemented  # a wrapper such as DTensor comes back with its plain tensors
        run = _RUNNERS.get(id(op)) or _RUNNERS.setdefault(id(op), _runner(op))
        with torch._C.DisableTorchFunction():
            if kwargs and getattr(kwargs.get("device"), "type", None) == "cuda":  # torch had our function mode off
                with Calling((GPUS.index(kwargs["device"]), GPUS.here("made")), CPU, checking=False):
                    return run(args, {**kwargs, "device": REAL_CPU})
            return run(args, kwargs or {})


Runner = Callable[[Any, dict[str, Any]], Any]
_RUNNERS: dict[int, Runner] = {}
"""By the operator's id, because its hash is computed in Python. The runner keeps the operator alive."""


def _runner(op: Any) -> Runner:
    """Choose how to run an operator. This is done once, since a training step runs thousands."""
    if op in _WHOLE_TENSOR_COLLECTIVES:
        return partial(_flattened, op)
    if not hasattr(op, "overloadpacket"):
        return partial(_higher_order, op)
    if op.namespace == "aten" and _is_only_composite(op):
        return partial(_decomposed, op)
    if op.namespace in ("c10d", "profiler") or op.is_view:
        return partial(_unchanged, op)
    if op.overloadpacket in _ACROSS_DEVICES:
        return partial(_across_devices, op)
    if op._schema.name.startswith(("aten::_foreach_", "aten::_fused_")):
        return partial(_for_each, op)
    return partial(_plain if _name(op) in _ANYWHERE or op.namespace != "aten" else _usually_on_one_gpu, op)


def _unchanged(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op(*args, **kwargs)


def _is_only_composite(op: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has("CompositeImplicitAutograd")
        and not has("CPU")
        and not has("CompositeExplicitAutograd")
    )


def _decomposed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator such as `to` as its parts. It arrives whole in inference mode, and inside a DTensor's op."""
    with Operators():
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _higher_order(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    GPUS.thread.in_higher_order_operator = True
    try:
        result = op(*args, **kwargs)
    finally:
        GPUS.thread.in_higher_order_operator = False
    _place_results(result, next(map(device_of, tensors_in(args)), CPU), None)
    return result


def _flattened(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].dim() != args[1].dim():  # gloo minds the shapes, and NCCL does not
        args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
    return op(*args, **kwargs)


def _shared_gpu(values: Iterable[Any]) -> tuple[int, Any] | None:
    """If all tensors among some values are dense and on one GPU, return it with the first one's origin."""
    found = None
    try:
        for value in values:
            if isinstance(value, torch.Tensor):
                storage = value.untyped_storage()
                device = storage._distdebug_allocation.device
                if found is None:
                    found = device, origins.computed_from(value)
                elif device != found[0]:
                    return None
            elif type(value) is list and value and type(value[0]) is not int:
                return None
    except (AttributeError, RuntimeError):  # on the CPU, or with no storage
        return None
    return found


def _usually_on_one_gpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Do what `_plain` does, in a fraction of its time if there is nothing to check."""
    shared = _shared_gpu((*args, *kwargs.values()))
    if shared is None or GPUS.forked:
        return _plain(op, args, kwargs)
    result = op._op(*args, **kwargs)
    _place_results(result, *(GPUS.thread.target or shared))
    return result


def _place_results(result: Any, device: int, origin: origins.Origin | None) -> None:
    for tensor in (result,) if isinstance(result, torch.Tensor) else tensors_in(result):
        storage = origins.storage(tensor)
        if held := allocation(storage):
            held.resize(storage.nbytes())  # `out=` and `resize_` may have changed it
        else:
            GPUS.place(storage, device, origin)


@cache
def _name(op: Any) -> str:
    name = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def _is_pointwise(op: Any) -> bool:
    """Look for the tag on any overload of the functional operator, since many in-place ones lack it."""
    packet = getattr(aten, _name(op), op.overloadpacket)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _arguments(op: Any, args: Any, names: Sequence[str]) -> list[Any]:
    return tensors_in([arg for schema, arg in zip(op._schema.arguments, args, strict=False) if schema.name in names])


def _is_among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _operands(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that decide where the operator runs."""
    operands, name = tensors_in(args, list(kwargs.values())), _name(op)
    if name == "index":
        return [args[0], *(index for index in operands[1:] if device_of(index) != CPU)]
    if name not in _ANYWHERE:
        return operands
    moved = _arguments(op, args, _ANYWHERE[name])
    moved += [values for values in _arguments(op, args, ("values",)) if values.dim() == 0]
    return [tensor for tensor in operands if not _is_among(tensor, moved)]


def _cpu_scalars(op: Any, args: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """Return the operands for which the operator would take a 0-dim CPU tensor."""
    if _name(op) in _CPU_SCALARS:
        return _arguments(op, args, _CPU_SCALARS[_name(op)])
    return operands if _is_pointwise(op) else ()


def _plain(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    state = GPUS.thread
    operands = _operands(op, args, kwargs)
    written = (tensors_in(kwargs.get("out")) or operands[:1]) if op._schema.is_mutable else []
    leader = _leader(op, operands, written, _cpu_scalars(op, args, operands))
    state.in_gpu_operator = leader is not None
    try:
        result = op(*args, **kwargs)
    finally:
        state.in_gpu_operator = False
    origin: origins.Origin | None
    if state.target is not None:
        device, origin = state.target
    elif leader is not None:
        device, origin = device_of(leader), origins.computed_from(leader)
    else:
        device, origin = (CPU, origins.computed_from(operands[0])) if operands else (state.ambient, None)
    _place_results(result, device, None if written and device == CPU else origin)
    return result


def _leader(op: Any, operands: Sequence[Any], written: Sequence[Any], scalars: Sequence[Any]) -> Any:
    """Return the first operand on a GPU. Raises if another one is where CUDA would not accept it."""
    devices = [device_of(tensor) for tensor in operands]
    first = next((index for index, device in enumerate(devices) if device != CPU), None)
    if first is None:
        return None
    GPUS.initialize()
    if GPUS.thread.checking and op.namespace == "aten":
        for tensor, device in zip(operands, devices, strict=True):
            if device != devices[first] and not _may_be_elsewhere(op, tensor, written, scalars):
                error = DeviceMismatch(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{as_device(devices[first])} and {as_device(device)}! (in {op.overloadpacket.__name__})"
                )
                involved = (t for t in operands if t is tensor or t.dim() or device_of(t) != CPU)
                error.operands = sorted(involved, key=lambda t: -t.dim())
                raise error
    return operands[first]


def _may_be_elsewhere(op: Any, tensor: Any, written: Sequence[Any], scalars: Sequence[Any]) -> bool:
    storage = origins.storage(tensor)
    if storage is None or storage.device != REAL_CPU:
        return True
    if device_of(tensor) != CPU and _name(op) not in ("masked_fill", "where"):  # which take a number from any device
        return False
    return tensor.dim() == 0 and _is_among(tensor, scalars) and not _is_among(tensor, written)


def _across_devices(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket is aten._pack_padded_sequence and device_of(args[1]) != CPU:
        where = as_device(device_of(args[1]))
        raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {where} Long tensor")
    if op is aten.set_.source_Tensor and device_of(args[0]) != device_of(args[1]):
        raise RuntimeError(f"Attempted to set the storage of a tensor on {args[0].device} to one on {args[1].device}")
    result = op(*args, **kwargs)
    if op.overloadpacket is aten.copy_:
        # Backward builds a gradient by copying into zeros that it made without a device.
        if not GPUS.thread.checking and (source := device_of(args[1])) != CPU:
            GPUS.place(origins.storage(result), source, origins.computed_from(args[1]))
    elif not op._schema.is_mutable:
        outputs = tensors_in(result)
        for tensor in outputs[:1] if op.overloadpacket is aten._pack_padded_sequence else outputs:
            GPUS.place(origins.storage(tensor), device_of(args[0]), origins.computed_from(args[0]))
    return result


def _for_each(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a `_foreach` operator, in which only the tensors at the same index have to share a device."""
    if not isinstance(args[0], list):
        return _plain(op, args, kwargs)
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
    number = [arg for arg in args if isinstance(arg, torch.Tensor) and device_of(arg) != CPU]
    homes = [_shared_gpu((*row, *number)) or _home(op, (*row, *number)) for row in zip(*lists, strict=False)]
    result = op(*args, **kwargs)
    for tensor, home in zip(tensors_in(result), homes, strict=False):
        GPUS.place(origins.storage(tensor), *home)
    return result


def _home(op: Any, row: Sequence[Any]) -> tuple[int, Any]:
    leader = _leader(op, row, row[:1] if op._schema.is_mutable else (), row)
    return (CPU, None) if leader is None else (device_of(leader), origins.computed_from(leader))
