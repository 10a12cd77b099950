"""A rank failed because a tensor was on the wrong device."""

import re
from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, group_ranks, paragraphs, who

_NO_CUDA = re.compile(
    r"not compiled with CUDA|doesn't have NCCL built in|no NVIDIA driver|No CUDA GPUs|no attribute '_cuda_|"
    r"only supported with GPUs|deserialize object on a CUDA device|Cannot access accelerator device|"
    r"not linked with support for cuda|without ATen_cuda|from the 'CUDA' backend|no accelerator support is found|"
    r"instantiate dummy base class"
)
SEND_ON_CPU = "move tensors to the CPU before sending them inside objects, or send them with a tensor collective."
_ROLES = {
    "input": "the input",
    "parameter": "the parameter",
    "buffer": "the buffer",
    "attribute": "the attribute",
    "gradient": "the gradient of",
    "optimizer": "the optimizer's state for",
}


def explains(error: ev.Error) -> bool:
    """Whether this is left to the rules on devices."""
    refused = "Duplicate GPU detected" in error.message or "associated with device type cpu" in error.message
    return bool(error.misplacement or refused or _lacks_cuda(error))


def _lacks_cuda(error: ev.Error) -> bool:
    return bool(_NO_CUDA.search(error.message)) or error.message.endswith("cannot be simulated.")


def find(job: Analysis) -> Iterator[Finding]:
    errors = {rank.number: rank.error for rank in job.ranks if rank.error and explains(rank.error)}
    victims = job.victims(errors)
    for ranks, error in group_ranks(errors, lambda error: describe.innermost(error.stack)):
        if error.misplacement:
            yield _misplaced(job.ranks[ranks[0]], ranks, error, error.misplacement, victims)
        elif _lacks_cuda(error):
            yield _no_cuda(job, ranks, error)
        elif "Duplicate GPU" in error.message:
            yield _same_gpu(job, ranks, error)
        else:
            yield _cpu_to_nccl(job, ranks, error, victims)


def _name(suspect: ev.Suspect) -> str:
    if not suspect.name:
        return "a tensor"
    return f"{_ROLES.get(suspect.role, '')} `{suspect.name.partition(':')[0]}`".strip()


def _misplaced(rank: Rank, ranks: list[int], error: ev.Error, found: ev.Misplacement, victims: str) -> Finding:
    odd, other = found.odd, found.other
    rule, why, hint = _cause(found)
    wraps = [frame for model in rank.run.models if (frame := describe.innermost(rank.sites[model.site]))]
    moved_by_ddp = odd.role == "input" and describe.innermost(odd.origin) in (None, *error.stack)
    wraps = [frame for frame in wraps[-1:] if moved_by_ddp and "device_ids" in frame.code]
    if wraps:
        why = f"DDP moves the inputs to the `device_ids` that it was given at {wraps[0].place}."
        hint = "give DDP device_ids=[local_rank]."
    inside = f" in `{found.module or found.model}`" if found.model else ""
    rows = [
        [_name(suspect), suspect.device, *([f"{suspect.how} at {at.place}", at.code] if at else ["", ""])]
        for suspect, at in ((each, describe.innermost(each.origin)) for each in (odd, other))
    ]
    own = f"Rank {ranks[0]}'s own device is {found.expected}. " if found.expected else ""
    return Finding(
        "device",
        rule,
        "error",
        ranks,
        f"on {who(ranks[:1])}{inside}, {_name(odd)} is on {odd.device}, "
        f"but {_name(other).replace('a tensor', 'another')} is on {other.device}.",
        paragraphs(
            columns(rows),
            (own + why).strip() + (f" It failed likewise on {who(ranks[1:])}." if ranks[1:] else ""),
            f"{describe.traceback(error.stack)}\n  {describe.headline(error)}",
            victims,
        ),
        hint,
        locate([(ranks, odd.origin), (ranks, error.stack)], [(ranks, frame) for frame in wraps]),
    )


def unpickled(origin: ev.Stack) -> bool:
    """Whether a tensor that was loaded came inside an object from another rank."""
    return any("_object" in frame.code for frame in origin[-1:])


def _cause(found: ev.Misplacement) -> tuple[str, str, str]:
    odd = found.odd
    if odd.how == "loaded" and unpickled(odd.origin):
        return "device-mismatch", "A pickled tensor comes back on the device that it left.", SEND_ON_CPU
    if odd.how == "loaded":
        return (
            "load-without-map-location",
            "torch.load puts each tensor back on the device that it was saved from.",
            "pass map_location='cpu', or this rank's device, to torch.load.",
        )
    if odd.role == "parameter" and odd.wrapped_on not in ("", odd.device):
        return (
            "moved-after-wrapping",
            f"The model was moved after DDP had wrapped it on {odd.wrapped_on}. Module.to() works in place.",
            "leave the model where it is, and give that code this rank's device or a copy of the model.",
        )
    if odd.role == "attribute":
        attribute = odd.name.rpartition(".")[2].partition("[")[0]
        return (
            "not-a-buffer",
            "It is a plain attribute, and Module.to() moves only parameters and buffers.",
            f'create it with self.register_buffer("{attribute}", ..., persistent=False).',
        )
    if odd.role in ("unregistered", "stray"):
        where = "is in a plain list or dict" if odd.role == "unregistered" else "is not part of the model"
        return (
            "unregistered-layer",
            f"Its layer {where}, so Module.to(), DDP and the optimizer all miss it.",
            "create layers in __init__, and keep them in an nn.ModuleList or nn.ModuleDict.",
        )
    if odd.role in ("parameter", "buffer"):
        return (
            "model-on-wrong-device",
            "It was put there by the line above." if odd.how == "moved" else "Nothing has moved it since it was made.",
            "move the model to this rank's device, after all its layers have been added.",
        )
    if odd.role == "optimizer":
        return (
            "optimizer-on-wrong-device",
            "An optimizer's state stays where its parameters were when that state was made or loaded.",
            "move the model first, and only then create the optimizer and load its state.",
        )
    if odd.role != "input" and odd.device == "cpu" and odd.how == "made":
        return (
            "made-on-cpu",
            "A new tensor is on the CPU unless it is given a device.",
            "pass `device=x.device` where it is made, use a method such as x.new_zeros(...), or move it with .to().",
        )
    return (
        "input-on-wrong-device" if odd.role == "input" else "device-mismatch",
        "",
        "move it to this rank's device, torch.device('cuda', local_rank), not to a fixed one."
        if odd.device != "cpu"
        else "move it to this rank's device with .to(device), and keep the result: Tensor.to() returns a copy.",
    )


def _no_cuda(job: Analysis, ranks: list[int], error: ev.Error) -> Finding:
    nproc = len(job.ranks)
    if job.recording.manifest.simulated_gpus:
        rule, summary = "not-simulated", "used a part of CUDA that simulated GPUs do not have"
        hint = "skip that call while simulating, or run on a real GPU."
    else:
        rule, summary = "no-gpu", "asked for CUDA, and there is none here"
        hint = f"run it on simulated GPUs, with simulate_gpus={nproc} or --simulate-gpus {nproc}."
    summary = f"{who(ranks)} {summary}, at {describe.place(error.stack)}."
    return Finding(
        "device", rule, "error", ranks, summary, describe.exception(error), hint, locate([(ranks, error.stack)])
    )


def _same_gpu(job: Analysis, ranks: list[int], error: ev.Error) -> Finding:
    ops = job.ranks[ranks[0]].run.ops
    slot = ops[-1].slot if ops else {}
    device = ops[-1].call.device if ops else "one GPU"
    sharing = sorted({*ranks, *(rank for rank, op in slot.items() if op.call.device == device)})
    culprits = [rank for rank in sharing if device != f"cuda:{rank}"] or sharing
    first = job.ranks[culprits[0]]
    moves = [first.sites[move.site] for move in first.moves if move.destination == device][-1:]
    uses = [rank.run.gpus for rank in job.ranks if rank.run.gpus]
    if any(use.count < len(job.ranks) for use in uses) and not any(use.count == 1 for use in uses):
        why, hint = "There are fewer GPUs than ranks.", "start one rank for each GPU, or use gloo."
    else:
        unset = not any(use.chosen for use in uses)
        why = "Nothing called torch.cuda.set_device, so `.cuda()` and 'cuda' mean cuda:0 on every rank. " * unset
        hint = 'begin with torch.cuda.set_device(int(os.environ["LOCAL_RANK"])), and use one rank for each GPU.'
    moved = "".join(f"The model went there at {describe.place(stack)}." for stack in moves)
    return Finding(
        "device",
        "shared-gpu",
        "error",
        culprits,
        f"{who(sharing, 'is', 'are')} on {device} together, and NCCL needs a GPU for each rank.",
        paragraphs(f"{why} {moved}".strip().replace("  ", " "), describe.exception(error)),
        hint,
        locate([*((culprits, stack) for stack in moves), (sharing, error.stack)]),
    )


def _cpu_to_nccl(job: Analysis, ranks: list[int], error: ev.Error, victims: str) -> Finding:
    ops = job.ranks[ranks[0]].run.ops[-1:]
    what = (
        "DDP a model"
        if ops and ops[0].call.purpose == "DDP setup"
        else f"{ops[0].call.op} a tensor"
        if ops
        else "it data"
    )
    return Finding(
        "device",
        "cpu-tensor-to-nccl",
        "error",
        ranks,
        f"{who(ranks)} gave {what} on the cpu, but the group's backend is NCCL, which takes only GPU tensors.",
        paragraphs(describe.exception(error), victims),
        "move it to this rank's device first, or init_process_group with 'cpu:gloo,cuda:nccl'.",
        locate([(ranks, error.stack)]),
    )
