"""What the stack says about the optimizer step whose hook is running."""

import sys
from typing import Any

from distdebug.probes.frames import outwards, variables


def stepping() -> list[Any]:
    """Return the optimizers that are inside `step`, innermost first.

    ZeRO steps an inner optimizer. One whose `step` calls that of its base class is listed twice.
    """
    frames = (frame for frame in outwards(sys._getframe(1)) if frame.f_code.co_name == "wrapper")
    return [variables(it).get("self") for it in frames if it.f_code.co_filename.endswith("optim/optimizer.py")]


def is_making_state() -> bool:
    """Whether torch.distributed.checkpoint is stepping an optimizer on zeros, only to make it create its state."""
    codes = (frame.f_code for frame in outwards(sys._getframe(1)))
    return any(
        it.co_name == "_init_optim_state" and it.co_filename.endswith("checkpoint/state_dict.py") for it in codes
    )
