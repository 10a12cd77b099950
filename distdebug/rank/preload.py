"""Imported by the fork server, once, so that each rank starts with torch already loaded."""

import gc
import os
from contextlib import suppress
from importlib import import_module

_launcher = os.getppid()
os.setsid()  # out of reach of Ctrl-C and Jupyter's stop button
gc.disable()  # collections take a seventh of the time to import torch, and free little

# DDP and optimizers import the second and third on first use, which takes seconds.
for _name in ("torch", "torch._dynamo", "torch.distributed.fsdp", "distdebug.rank.server"):
    if os.getppid() != _launcher:
        os._exit(0)
    import_module(_name)

import_module("distdebug.probes.suite").discover()
if "JPY_PARENT_PID" in os.environ:  # under a Jupyter kernel, whose ranks may get `%%ranks` cells
    import_module("distdebug.rank.shell")

# torch makes an operator's Python object on first use, which would cost each rank 2 MB of copied pages.
_operators = import_module("torch").ops.c10d
for _name in import_module("distdebug.probes.c10d.arguments").LAYOUTS:
    if hasattr(_operators, _name):
        _ = getattr(_operators, _name).default

# init_process_group empties the cache of this table. Freeing it there would cost each rank another megabyte.
with suppress(AttributeError):
    _dynamo_rules = import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()

gc.freeze()  # or each rank's first collection would copy every page
gc.enable()
