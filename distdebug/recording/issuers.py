"""Who issued an op, and in which role: read from the library frames above the op, and put into words.

torch's own frames are listed here, and not beside their probes, because Flight Recorder dumps are read without torch.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from distdebug.recording.events import Call, Issuer, Role
from distdebug.text.words import unit_name


class Caller(NamedTuple):
    """A kind of library frame that issues ops. `pattern` is searched in the frame's "file:function"."""

    pattern: str
    issuer: Issuer
    role: Role = Role.NONE
    via: str = ""
    """What reports call these ops, where the issuer and the role do not say enough."""


USER = Caller("", Issuer.USER)
DDP_REDUCER = Caller("", Issuer.DDP, Role.GRADIENTS)

# The first that matches any frame wins.
TORCH_CALLERS = (
    Caller(r"algorithms/join\.py:__exit__", Issuer.JOIN, Role.SHADOW),
    Caller(r":(notify_join_context|_check_global_requires_backward_grad_sync)$", Issuer.JOIN),
    Caller(r"distributed/checkpoint/utils\.py", Issuer.CHECKPOINT),
    Caller(r":(\w*state_dict\w*|summon_full_params|_unshard_params)$", Issuer.CHECKPOINT, Role.STATE_DICT),
    Caller(r":_?clip_grad_norm_$", Issuer.LIBRARY, Role.CLIPPING),
    Caller(r"nn/parallel/distributed\.py:__init__", Issuer.DDP, Role.SETUP),
    Caller(r"nn/parallel/distributed\.py:_sync_(module_)?buffers", Issuer.DDP, Role.BUFFERS),
    Caller(r"nn/parallel/distributed\.py:_pre_forward", Issuer.DDP, Role.BUCKETS),
    Caller(r"ddp_comm_hooks/", Issuer.DDP, Role.GRADIENTS),
    Caller(r"nn/modules/_functions\.py", Issuer.SYNC_BATCH_NORM),
    Caller(r"fsdp/.*:_prefetch_(handle|unshard)$", Issuer.FSDP, Role.PREFETCH),
    Caller(r"fsdp/_exec_order_utils\.py", Issuer.FSDP, Role.ORDER_CHECK),
    Caller(r"distributed/tensor/_api\.py:full_tensor", Issuer.DTENSOR, Role.FULL_TENSOR),
    Caller(r"distributed/tensor/", Issuer.DTENSOR),
    Caller(r"distributed/fsdp/|fully_sharded_data_parallel\.py", Issuer.FSDP),
    Caller(r"distributed/pipelining/", Issuer.PIPELINE),
)
_OBJECT_COLLECTIVE = re.compile(r"distributed_c10d\.py:([a-z]\w+_object(_list)?)$")
_PURPOSES = {
    (Issuer.USER, Role.NONE): "",
    (Issuer.JOIN, Role.SHADOW): "join(), standing in for a rank that has finished",
    (Issuer.JOIN, Role.NONE): "join() bookkeeping",
    (Issuer.CHECKPOINT, Role.NONE): "distributed checkpoint",
    (Issuer.CHECKPOINT, Role.STATE_DICT): "state dict",
    (Issuer.LIBRARY, Role.CLIPPING): "gradient clipping",
    (Issuer.DDP, Role.BUFFERS): "DDP buffer broadcast",
    (Issuer.DDP, Role.BUCKETS): "DDP bucket rebuild",
    (Issuer.DTENSOR, Role.FULL_TENSOR): "DTensor.full_tensor",
    (Issuer.PIPELINE, Role.NONE): "pipeline stage",
}


def identify(places: Sequence[str], others: Sequence[Caller] = ()) -> Caller:
    """Return the caller of an op. `places` are "file:function", innermost first, and `others` add to torch's."""
    # Only DDP's reducer issues collectives from C++ while autograd runs.
    if places and places[0].endswith(":_engine_run_backward"):
        return DDP_REDUCER
    for caller in (*TORCH_CALLERS, *others):
        if any(re.search(caller.pattern, place) for place in places):
            return caller
    match = next(filter(None, map(_OBJECT_COLLECTIVE.search, places)), None)
    return Caller("", Issuer.USER, Role.OBJECTS, match[1]) if match else USER


def purpose(call: Call) -> str:
    """Say who issued an op and why, as in "DDP gradients". Empty for the program's own ops."""
    if call.unit and call.role in (Role.PARAMETERS, Role.GRADIENTS, Role.PREFETCH):
        prefetch = " prefetch" * (call.role is Role.PREFETCH)
        return f"{call.via or 'FSDP'}{prefetch} {call.op.replace('_', '-')} of {unit_name(call.unit)}"
    return call.via or _PURPOSES.get((call.issuer, call.role), f"{call.issuer.value} {call.role.value}".strip())
