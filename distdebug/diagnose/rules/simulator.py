"""The job failed at something that simulated GPUs cannot do, which says nothing against its code."""

import re
from typing import NamedTuple

from distdebug.diagnose import describe
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.rules.gpus import NO_CUDA
from distdebug.recording import events as ev
from distdebug.text.words import who


class _Limit(NamedTuple):
    pattern: str
    """Matches the exception's message."""
    why: str
    hint: str


_SKIP = "skip that call while simulating"
_CUDA_ONLY = r"flash_attn\w*|apex|transformer_engine\w*|xformers|bitsandbytes|cupy|amp_C|deep_ep|\w+_cuda"
_LIMITS = (
    _Limit(r"cannot be simulated\.$", "This needs a real GPU.", _SKIP),
    _Limit(
        r"^No module named 'triton'",
        "Triton comes with torch's CUDA build, and this machine does not have it.",
        "pip install triton, which is enough for code that imports it and launches no kernel",
    ),
    _Limit(
        rf"^No module named '({_CUDA_ONLY})'|active drivers|cannot be accessed from Triton|CUDA_HOME|"
        r"lib(cuda|cudart|cublas|nvrtc|nccl)\.so|NVML Shared Library|Driver Not Loaded",
        "Custom CUDA kernels and NVIDIA's libraries need a real GPU.",
        "choose the program's plain PyTorch path while simulating",
    ),
    _Limit(
        r"not implemented for '(Half|BFloat16|Float8\w+|ComplexHalf)'|Unsupported dtype (Half|BFloat16)|"
        r"mixed dtype \(CPU\)|DNNL does not support",
        "The simulator runs the CPU's kernels, which take fewer dtypes than CUDA's.",
        "use float32 there while simulating",
    ),
    _Limit(
        r"with arguments from the '(Sparse)?CPU' backend|(not supported|only supports?) (on |for )?(the )?(CPU|CUDA)\b|"
        r"aten\.\w*(_cpu|mkldnn)\S* does not have a sharding strategy",
        "The simulator runs the CPU's kernels, and torch has none that does this.",
        _SKIP,
    ),
    _Limit(
        r"Backend gloo does not|Cannot use ReduceOp\.\w+ with Gloo|Gloo\S* (does not support|only supports)|"
        r"ProcessGroupGloo::\w+: unsupported|Pair is not connected|^Invalid scalar type",
        "The simulator runs NCCL's collectives on gloo, which does not have this one.",
        _SKIP,
    ),
    _Limit(NO_CUDA.pattern, "This reaches CUDA by a path that the simulator does not replace.", _SKIP),
)


@rule(
    "not-simulated",
    "device",
    Stage.EXCEPTION,
    "The code reached a limit of the simulator, and may be correct on real GPUs.",
    order=15,
    title="Simulator's limit",
)
def not_simulated(failure: Failure) -> Explanation | None:
    if not (failure.job.recording.manifest.simulated_gpus and (limit := _limit(failure.error))):
        return None
    return failure.explain(
        f"{who(failure.ranks)} needed something that simulated GPUs cannot do{describe.at(failure.error.stack)}.",
        f"{limit.why} This is the simulator's limit, and does not show a bug in your code.",
        f"{limit.hint}, or run on real GPUs.",
    )


def _limit(error: ev.Error) -> _Limit | None:
    """Look in the error's causes too, since libraries wrap what they catch."""
    found = next((limit for limit in _LIMITS if re.search(limit.pattern, error.message)), None)
    return found or (_limit(error.cause) if error.cause and error.explicit_cause else None)
