"""What a collective is for, read from the library frames between the user's line and the op."""

import re
from collections.abc import Sequence

DDP_GRADIENTS = "DDP gradients"
DDP_SETUP = "DDP setup"

# Each pattern is searched in "file:function", and the first that matches any frame wins.
_PURPOSES = {
    r"algorithms/join\.py:__exit__": "join(), standing in for a rank that has finished",
    r":(notify_join_context|_check_global_requires_backward_grad_sync)$": "join() bookkeeping",
    r"distributed/checkpoint/utils\.py": "distributed checkpoint",
    r":(\w*state_dict\w*|summon_full_params|_unshard_params)$": "state dict",
    r":_?clip_grad_norm_$": "gradient clipping",
    r"nn/parallel/distributed\.py:__init__": DDP_SETUP,
    r"nn/parallel/distributed\.py:_sync_(module_)?buffers": "DDP buffer broadcast",
    r"nn/parallel/distributed\.py:_pre_forward": "DDP bucket rebuild",
    r"ddp_comm_hooks/": DDP_GRADIENTS,
    r"nn/modules/_functions\.py": "SyncBatchNorm",
    r"fsdp/.*:_prefetch_(handle|unshard)$": "FSDP prefetch",
    r"fsdp/_exec_order_utils\.py": "FSDP order check",
    r"distributed/tensor/_api\.py:full_tensor": "DTensor.full_tensor",
    r"distributed/tensor/": "DTensor",
    r"distributed/fsdp/|fully_sharded_data_parallel\.py": "FSDP",
    r"distributed/pipelining/": "pipeline stage",
}
_OBJECT_COLLECTIVE = r"distributed_c10d\.py:([a-z]\w+_object(_list)?)$"


def purpose_of(places: Sequence[str]) -> str:
    """`places` are "file:function", innermost first. Empty for a call of the program's own."""
    # Only DDP's reducer issues collectives from C++ while autograd runs.
    if places and places[0].endswith(":_engine_run_backward"):
        return DDP_GRADIENTS
    known = (text for pattern, text in _PURPOSES.items() if any(re.search(pattern, place) for place in places))
    objects = (match[1] for place in places if (match := re.search(_OBJECT_COLLECTIVE, place)))
    return next(known, "") or next(objects, "")
