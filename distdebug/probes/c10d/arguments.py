"""Reads the arguments of torch's c10d operators into the fields of a `Call`."""

import sys
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distdebug.probes.frames import outwards, variables
from distdebug.probes.tensors import device_name, dtype_name, tensors_in
from distdebug.recording.events import Shape

_NUMBERS = ("root_rank", "dst", "src", "tag", "input_split_sizes", "output_split_sizes")
_REDUCE_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_FORM, _SHAPE = attrgetter("shape", "dtype", "device"), attrgetter("shape")


class Layout(NamedTuple):
    """Which positional arguments of an operator matter."""

    op: str
    data: int
    """What the user passed in."""
    agreed: int
    """The tensors whose sizes are the same on every rank."""
    whole: bool = False
    """Whether `agreed` holds every rank's part in one tensor, as opposed to a list of parts."""


LAYOUTS = {
    "allreduce_": Layout("all_reduce", 0, 0),
    "allreduce_coalesced_": Layout("all_reduce", 0, 0),
    "broadcast_": Layout("broadcast", 0, 0),
    "reduce_": Layout("reduce", 0, 0),
    "allgather_": Layout("all_gather", 1, 0),
    "allgather_coalesced_": Layout("all_gather", 1, 0),
    "_allgather_base_": Layout("all_gather", 1, 0, whole=True),
    "allgather_into_tensor_coalesced_": Layout("all_gather", 1, 0, whole=True),
    "reduce_scatter_": Layout("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": Layout("reduce_scatter", 1, 1, whole=True),
    "reduce_scatter_tensor_coalesced_": Layout("reduce_scatter", 1, 1, whole=True),
    "gather_": Layout("gather", 1, 1),
    "gather_into_tensor_": Layout("gather", 1, 1),
    "scatter_": Layout("scatter", 0, 0),
    "alltoall_": Layout("all_to_all", 1, 1),
    "alltoall_base_": Layout("all_to_all", 1, 1, whole=True),
    "barrier": Layout("barrier", 0, 0),
    "monitored_barrier_": Layout("monitored_barrier", 0, 0),
    "send": Layout("send", 0, 0),
    "recv_": Layout("recv", 0, 0),
    "recv_any_source_": Layout("recv", 0, 0),
}


class Arguments(NamedTuple):
    """The fields of a `Call` that come from the operator's arguments."""

    op: str
    device: str
    shapes: tuple[Shape, ...] = ()
    dtype: str = ""
    sizes: tuple[int, ...] = ()
    expects: tuple[int, ...] = ()
    root: int | None = None
    reduce: str = ""
    peer: int | None = None
    tag: int = 0
    communicator: int = 0


class Operator:
    """One of the operators in `LAYOUTS`."""

    def __init__(self, name: str) -> None:
        self.layout, self.overload = LAYOUTS[name], getattr(torch.ops.c10d, name).default
        self._names = [argument.name for argument in self.overload._schema.arguments]
        self.group_at = self._names.index("process_group")
        self._reduce_at = self._names.index("reduce_op") if "reduce_op" in self._names else None
        self._numbers_at = [at for at, name in enumerate(self._names) if name in _NUMBERS]

    def key(self, args: tuple[Any, ...]) -> tuple[object, ...]:
        """Return all that `read` depends on, in a fraction of its time."""
        key: list[object] = [self, *map(_FORM, tensors_in(args[self.layout.data]))]
        if self.layout.data:  # the outputs come first
            key += map(_SHAPE, tensors_in(args[0]))
        if self._reduce_at is not None:
            key.append(_reduce_op(args[self._reduce_at]))
        for at in self._numbers_at:
            key.append(tuple(args[at]) if type(args[at]) is list else args[at])
        return tuple(key)

    def read(self, args: tuple[Any, ...], members: tuple[int, ...]) -> Arguments:
        layout = self.layout
        data, named = tensors_in(args[layout.data]), dict(zip(self._names, args, strict=False))
        device = device_name(data[0].device) if data else "cpu"
        if "barrier" in layout.op or not data:
            return Arguments(layout.op, device)
        expects: tuple[int, ...] = ()
        if layout.op == "all_to_all" and layout.whole:
            sizes = _split(args[1], named["input_split_sizes"], len(members))
            expects = _split(args[0], named["output_split_sizes"], len(members))
        else:
            sizes = tuple(tensor.numel() for tensor in tensors_in(args[layout.agreed]))
            if layout.whole:
                sizes = tuple(total // len(members) for total in sizes) * len(members)
            if layout.op == "all_to_all":
                expects = tuple(tensor.numel() for tensor in args[0])
        return Arguments(
            layout.op,
            device,
            tuple(tuple(tensor.shape) for tensor in data),
            dtype_name(data[0].dtype),
            sizes,
            expects,
            _global_rank(named.get("root_rank"), members),
            _reduce_op(named["reduce_op"]) if "reduce_op" in named else "",
            _global_rank(named.get("dst", named.get("src")), members),
            named.get("tag", 0),
        )


def _split(tensor: Any, rows: list[int], parts: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // parts,) * parts
    row = torch.Size(tensor.shape[1:]).numel()
    return tuple(count * row for count in rows)


def _global_rank(index: int | None, members: tuple[int, ...]) -> int | None:
    # An index out of range is torch's to refuse.
    return members[index] if index is not None and 0 <= index < len(members) else index


def _reduce_op(boxed: Any) -> str:
    try:
        return _REDUCE_NAMES[boxed._get_method("op")()]
    except RuntimeError:
        # An older torch does not show it to a kernel, but torch.distributed's function still has it. DDP sums.
        callers = (f for f in islice(outwards(sys._getframe()), 12) if f.f_code.co_filename.endswith("_c10d.py"))
        options: Any = next((variables(frame).get("opts") for frame in callers), None)
        return options.reduceOp.op.name if hasattr(options, "reduceOp") else "SUM"
