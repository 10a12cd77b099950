"""Takes the device out of torch's Python calls, so that C++ sees only the CPU."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device as default_device

from distdebug.probes import origins
from distdebug.simulate import amp, attention, batch_norm, refusals
from distdebug.simulate.gpus import CPU, GPUS, REAL_CPU, Calling, Target, as_device, device_of, tensors_in

_Base = torch._C.TensorBase
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_SPECIAL = _FROM_DATA | {function.__name__ for function in default_device._device_constructors()}
_DEVICE_OPTIONS = {"device", "pin_memory", "generator"}


class Calls(TorchFunctionMode):
    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        kwargs = kwargs or {}
        if name == "__set__" and function.__self__ is _Base.grad:
            refusals.check_gradient(*args)
        elif check := refusals.CHECKS.get(function):
            check(*args, **kwargs)
        if name in _METHODS and args and isinstance(args[0], torch.Tensor):
            return _METHODS[name](*args, **kwargs)
        # A method such as Tensor.unflatten calls its C++ namesake, which would be handed back here for ever.
        if type(function) is types.FunctionType and not _overrides_cpp(function):
            # What a Python function calls has to pass through here too, including backward's hooks.
            with self, Calling(None, CPU, checking=False):
                result = redispatch_function(function, kinds, args, kwargs)
            if name == "__deepcopy__":
                GPUS.place(origins.storage(result), device_of(args[0]), None)
                origins.mark(origins.storage(result), GPUS.here("made"))
            return result
        if function is torch.device or name == "_parse_to":
            return _with_named_index(function, args, dict(kwargs))
        if name in _SPECIAL or not _DEVICE_OPTIONS.isdisjoint(kwargs):
            return _call(function, name, args, dict(kwargs))
        return _ordinary_call(function, name, args, kwargs)


def _overrides_cpp(function: Any) -> bool:
    """Whether this stands in for a method in C++: one of Tensor's own, or one that `verify` has wrapped."""
    if isinstance(inspect.unwrap(function), types.MethodDescriptorType):
        return True
    return function.__module__ == "torch._tensor" and function.__name__ in vars(_Base)


def _attribute(getter: Any, tensor: Any) -> Any:
    value = getter(tensor)
    if getter.__self__ is _Base.grad and value is not None:  # autograd may have made it from nothing
        GPUS.place(origins.storage(value), device_of(tensor), None)
    return value


def _with_named_index(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turn a bare device index into a CUDA device, because C++ would look for an accelerator and find none."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return function(*args, **kwargs)


def _ordinary_call(function: Any, name: str, args: Any, kwargs: dict[str, Any], target: Target = None) -> Any:
    """Call a function that is given no device, or whose device has been taken out and is `target`."""
    devices = [device_of(arg) for arg in args if isinstance(arg, torch.Tensor)]
    ambient = devices[0] if devices and isinstance(args[0], torch.Tensor) else _device_of_first(args)
    if len(set(devices)) > 1 and torch.is_grad_enabled() and name != "__set__":
        args = _with_gradients_sent_home(name, args)
    if name in amp.IN_FLOAT32 and ambient != CPU and "out" not in kwargs and torch.is_autocast_enabled("cpu"):
        args = amp.widened(args)
    elif name == "scaled_dot_product_attention" and device_of(args[0] if args else kwargs["query"]) != CPU:
        function = partial(attention.on_gpu, function)
    # Indexing turns a Python list or number into a CPU tensor, and `x[0] = cpu_tensor` is a copy.
    # ctc_loss moves its lengths in C++, where that changes nothing.
    with Calling(target, CPU if name in ("__getitem__", "__setitem__") else ambient, checking=name != "ctc_loss"):
        return function(*args, **kwargs)


def _device_of_first(args: Any) -> int:
    return next(map(device_of, tensors_in(args[:1])), CPU)


def _call(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a constructor, or a function that is given a device or a generator."""
    if kwargs.pop("pin_memory", False):
        return _pinned(_call(function, name, args, kwargs))
    constructs = function in default_device._device_constructors()
    asked = kwargs.get("device")
    if asked is None and constructs:
        asked = default_device.CURRENT_DEVICE  # set_default_device's own mode would run after this one
    device = None if asked is None else GPUS.parse(asked)
    if device is not None:
        kwargs["device"] = REAL_CPU
    if name in _FROM_DATA:
        if asked is None:
            device = device_of(args[0]) if args and isinstance(args[0], torch.Tensor) else CPU
        return _from_data(function, args, kwargs, device)
    if asked is None and constructs and all(tensor.dim() == 0 for tensor in tensors_in(args[:1])):
        device = CPU  # a 0-dim input is just a number, as in `torch.arange(lengths.max())`
    if kwargs.get("generator") is not None:
        operands = tensors_in(args, kwargs.get("out"))
        runs_on = GPUS.parse(operands[0].device) if operands and asked is None else device
        refusals.check_generator(kwargs["generator"], runs_on)
    return _ordinary_call(function, name, args, kwargs, None if device is None else (device, GPUS.here("made")))


def _with_gradients_sent_home(name: str, args: Any) -> Any:
    """In a call that legally mixes devices, move each gradient to its input's device, as autograd does."""

    def hooked(tensor: Any) -> Any:
        alias, device = tensor.view_as(tensor), device_of(tensor)
        alias.register_hook(lambda gradient: gradient if gradient is None else _move_back(gradient, device))
        return alias

    source = args[-1] if name in ("copy_", "__setitem__") else None
    return [
        hooked(arg) if isinstance(arg, torch.Tensor) and arg.requires_grad and (arg is source or not arg.dim()) else arg
        for arg in args
    ]


def _from_data(function: Any, args: Any, kwargs: dict[str, Any], device: int | None) -> Any:
    """Place the result of `torch.tensor` and the like, which run no operator and may share their input's memory."""
    requires_grad = kwargs.pop("requires_grad", False)
    with Calling(None, CPU, checking=False):
        result = function(*args, **kwargs)
    if device is not None:
        result = _move(result, device, "made")
        if origins.origin_of(result) is None:
            origins.mark(origins.storage(result), GPUS.here("made"))
    return result.requires_grad_() if requires_grad else result


def _move(tensor: Any, device: int, how: origins.How = "moved", **options: Any) -> Any:
    source = device_of(tensor)
    options["device"] = REAL_CPU
    if source == device or tensor.is_meta:
        with Calling(None, source, checking=True):
            return _Base.to(tensor, **options)
    with Calling((device, GPUS.here(how)), CPU, checking=True):
        moved = _Base.to(tensor, **{**options, "copy": True})
    if device == CPU and options.get("non_blocking"):
        _pinned(moved)
    if moved.grad_fn is not None:
        # To autograd the device never changed, so it would hand the gradient on where it is.
        moved.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else _move_back(g, source) for g in grads))
    return moved


def _move_back(gradient: Any, device: int) -> Any:
    with torch._C.DisableTorchFunction():
        return _move(gradient, device)


def _to(tensor: Any, *args: Any, **options: Any) -> Any:
    rest = list(args)
    device, like = options.pop("device", None), options.pop("tensor", None)
    if like is not None or (rest and isinstance(rest[0], torch.Tensor)):
        like = rest.pop(0) if like is None else like
        device, options["dtype"] = like.device, like.dtype
    elif rest and not isinstance(rest[0], torch.dtype):
        device = rest.pop(0)
    if rest and (rest[0] is None or isinstance(rest[0], torch.dtype)):
        options["dtype"] = rest.pop(0)
    options.update(zip(("non_blocking", "copy"), rest, strict=False))
    index = None if device is None else GPUS.parse(device)
    return _Base.to(tensor, device=device, **options) if index is None else _move(tensor, index, **options)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _move(tensor, GPUS.index(device), **options)


def _type(tensor: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    if dtype is None:
        name = _Base.type(tensor)
        return name if device_of(tensor) == CPU else name.replace("torch.", "torch.cuda.", 1)
    if isinstance(dtype, torch.dtype):
        return _Base.type(tensor, dtype, *args, **options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    source = device_of(tensor)
    device = CPU if ".cuda." not in name else GPUS.index() if source == CPU else source
    return _move(_Base.type(tensor, name.replace(".cuda.", ".")), device)


def _numpy(tensor: Any, *, force: bool = False) -> Any:
    if not force and (device := device_of(tensor)) != CPU:
        raise TypeError(
            f"can't convert {as_device(device)} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return _Base.numpy(_move(tensor, CPU) if force else tensor, force=force)


def _pinned(tensor: Any) -> Any:
    if device_of(tensor) != CPU:
        raise RuntimeError(f"cannot pin '{_type(tensor)}' only dense CPU tensors can be pinned")
    origins.storage(tensor)._distdebug_pinned = True
    return tensor


_METHODS: dict[str, Callable[..., Any]] = {
    **batch_norm.FUNCTIONS,
    "to": _to,
    "cuda": _cuda,
    "cpu": lambda tensor, **options: _move(tensor, CPU, **options),
    "type": _type,
    "type_as": lambda tensor, other: _to(tensor, other),
    "numpy": _numpy,
    "is_shared": lambda tensor: device_of(tensor) != CPU or origins.storage(tensor).is_shared(),
    "get_device": device_of,
    "pin_memory": lambda tensor, device=None: _pinned(_Base.clone(tensor)),
    "is_pinned": lambda tensor, device=None: hasattr(origins.storage(tensor), "_distdebug_pinned"),
}
