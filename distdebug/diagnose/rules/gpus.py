"""A rank has no GPU, or uses one that belongs to another rank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.rules.placement import MAP_LOCATION, SEND_ON_CPU
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import group_ranks, paragraphs, size, who

NO_CUDA = re.compile(
    r"not compiled with CUDA|doesn't have NCCL built in|no NVIDIA driver|No CUDA GPUs|no attribute '_cuda_|"
    r"only supported with GPUs|deserialize object on a CUDA device|Cannot access accelerator device|"
    r"not linked with support for cuda|without ATen_cuda|from the 'CUDA' backend|no accelerator support is found|"
    r"instantiate dummy base class"
)
_KERNEL_FAULTS = {
    "device-side assert": "The usual cause is an index out of range, such as a token id or a class label; the rank's "
    "log has the failed assertion.",
    **dict.fromkeys(
        ("illegal memory access", "misaligned address", "illegal instruction", "unspecified launch failure"),
        "The usual causes are a custom kernel, and a tensor that was freed or is on another GPU.",
    ),
}
_SET_DEVICE = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'


@rule("no-gpu", "device", Stage.EXCEPTION, "The code needs CUDA, and there is none.", order=20)
def no_gpu(failure: Failure) -> Explanation | None:
    if failure.job.recording.manifest.simulated_gpus or not NO_CUDA.search(failure.error.message):
        return None
    nproc, place = len(failure.job.ranks), describe.place(failure.error.stack)
    hint = f"run it on simulated GPUs, with simulate_gpus={nproc} or --simulate-gpus {nproc}."
    return failure.explain(f"{who(failure.ranks)} asked for CUDA, and there is none here, at {place}.", "", hint)


@rule(
    "kernel-fault",
    "device",
    Stage.EXCEPTION,
    "A CUDA kernel hit a device-side assert or an illegal access, which surfaces at a later line.",
    order=20,
)
def kernel_fault(failure: Failure) -> Explanation | None:
    error, configured = failure.error, failure.job.recording.provenance.configured
    if not (fault := next((text for text in _KERNEL_FAULTS if text in error.message), None)):
        return None
    cause = f"{_KERNEL_FAULTS[fault]} The rank cannot use its GPU again until job.restart()."
    if configured and configured.env.get("CUDA_LAUNCH_BLOCKING") == "1":
        return failure.explain(
            f"on {who(failure.ranks)}, a kernel failed{describe.at(error.stack)} ({fault}).",
            cause,
            "check that line's indices and sizes, or run it on the CPU, which names the bad value.",
        )
    surfaced = f"at {describe.place(error.stack)}" if ev.user_frames(error.stack) else "when the code had ended"
    return failure.explain(
        f"on {who(failure.ranks)}, an earlier kernel failed ({fault}), and the error surfaced {surfaced}.",
        f"Kernels run after the line that launches them has returned, so the place above is probably innocent. {cause}",
        'run it again with env={"CUDA_LAUNCH_BLOCKING": "1"}, or with CUDA_LAUNCH_BLOCKING=1 before the command. The '
        "error then comes from the line at fault.",
    )


@rule("cpu-tensor-to-nccl", "device", Stage.EXCEPTION, "An NCCL group was given a CPU tensor or model.", order=20)
def cpu_tensor_to_nccl(failure: Failure) -> Explanation | None:
    if "associated with device type cpu" not in failure.error.message:
        return None
    calls = (op.call for op in failure.first.run.ops[-1:])
    what = next(("DDP a model" if call.role is ev.Role.SETUP else f"{call.op} a tensor" for call in calls), "it data")
    return failure.explain(
        f"{who(failure.ranks)} gave {what} on the cpu, but the group's backend is NCCL, which takes only GPU tensors.",
        "",
        "move it to this rank's device first, or init_process_group with 'cpu:gloo,cuda:nccl'.",
    )


@rule(
    "shared-gpu",
    "device",
    Stage.EXCEPTION,
    "NCCL refused two ranks on one GPU, usually for want of `set_device`.",
    order=20,
)
def duplicate_gpu(failure: Failure) -> Explanation | None:
    if not re.search(r"Duplicate GPU detected|Multiple Ranks are using the same GPU", failure.error.message):
        return None
    job, topology, ops = failure.job, failure.job.topology, failure.first.run.ops
    slot, device = (ops[-1].slot, ops[-1].call.device) if ops else ({}, "one GPU")
    node = topology.ranks_on_node(failure.ranks[0])
    sharing = [rank for rank in node if rank in failure.ranks or (rank in slot and slot[rank].call.device == device)]
    suspects = sorted({*sharing, *failure.ranks})
    culprits = [rank for rank in suspects if device != f"cuda:{topology.local_rank(rank)}"] or suspects
    first = job.ranks[culprits[0]]
    moves = [first.sites[move.site] for move in first.moves if move.destination == device][-1:]
    uses = [gpus for rank in node if (gpus := job.ranks[rank].run.gpus)]
    why, hint = [], f"begin with {_SET_DEVICE}, and use one rank for each GPU."
    if any(use.count < len(node) for use in uses) and not any(use.count == 1 for use in uses):
        why, hint = ["There are fewer GPUs than ranks."], "start one rank for each GPU, or use gloo."
    elif not any(use.chosen for use in uses):
        why = ["Nothing called torch.cuda.set_device, so `.cuda()` and 'cuda' mean cuda:0 on every rank."]
    why += [f"The model went there at {describe.place(stack)}." for stack in moves]
    return Explanation(
        culprits,
        f"{who(sharing, 'is', 'are')} on {device} together, and NCCL needs a GPU for each rank.",
        paragraphs(" ".join(why), describe.exception(failure.error)),
        hint,
        locate([*((culprits, stack) for stack in moves), (sharing, failure.error.stack)]),
    )


@rule(
    "different-gpu",
    "device",
    Stage.DIVERGENCE,
    "Some ranks gave an NCCL group a tensor on another GPU than before, and the others did not.",
    order=15,
    title="Hang",
)
def different_gpu(divergence: Divergence) -> Explanation | None:
    ops = divergence.ops[0].slot.values() if divergence.kind == "mismatch" else ()
    numbers = {op.call.communicator for op in ops if op.call.op not in TRANSFERS}
    if len(numbers) < 2:
        return None
    moved = [op for op in ops if op.call.communicator > min(numbers)]
    op, rank, ranks = moved[0], divergence.job.ranks[moved[0].rank], sorted(op.rank for op in moved)
    before = next((it.call.device for it in rank.ops if it.channel is op.channel and it.call.shapes), "another GPU")
    moves = [rank.sites[move.site] for move in rank.moves if move.destination == op.call.device][-1:]
    return divergence.explain(
        f"rank {op.rank} gave {op.call.op} a tensor on {op.call.device}, but had used {before} in this group.",
        "NCCL starts a new communicator for each GPU, which needs every rank. The other ranks went on with the old one."
        + "".join(f" A model was moved there at {describe.place(stack)}." for stack in moves),
        f"keep each rank's tensors and models on its own GPU. Begin with {_SET_DEVICE}, because `.cuda()` and "
        "all_gather_object use the current device.",
        [(ranks, frame) for stack in moves if (frame := describe.innermost(stack))],
        ranks,
    )


@dataclass(frozen=True)
class _ForeignUse:
    """A rank's use of another rank's GPU. The job runs, until that GPU is the first to fill up."""

    use: ev.GpuUse
    owner: int
    own_device: str
    only_gpu: bool
    """Whether the rank never used its own."""
    stack: ev.Stack

    @property
    def whose(self) -> str:
        return f"{self.use.device}, which is rank {self.owner}'s GPU"

    @property
    def held(self) -> str:
        return f"{size(self.use.peak)} and a context" if self.use.peak else "a context"

    def explain(self, ranks: list[int], summary: str, hint: str) -> Explanation:
        first_use = f"It was first used here:\n{describe.traceback(self.stack)}" if self.stack else ""
        why = "A process that uses a GPU gets a CUDA context there, of some hundred MB. "
        why += f"Rank {ranks[0]}'s own GPU is {self.own_device}."
        return Explanation(ranks, summary, paragraphs(first_use, why), hint, locate([(ranks, self.stack)]))


def _foreign_uses(job: Analysis) -> list[tuple[list[int], _ForeignUse]]:
    found = {rank.number: use for rank in job.ranks if (use := _foreign_use(job, rank))}
    return group_ranks(found, lambda it: (it.use.device, it.only_gpu, describe.innermost(it.stack)))


def _foreign_use(job: Analysis, rank: Rank) -> _ForeignUse | None:
    gpus = rank.run.gpus
    # There may not be enough GPUs to go round, or each rank may see only its own.
    if gpus is None or gpus.count < len(job.topology.ranks_on_node(rank.number)):
        return None
    for use in gpus.uses:
        owner = job.topology.gpu_owner(rank.number, use.device)
        if owner is not None and owner != rank.number and not _is_split_onto(rank, use.device):
            moves = (rank.sites[move.site] for move in rank.moves if move.destination == use.device)
            only_gpu = all(each.device != gpus.expected for each in gpus.uses)
            return _ForeignUse(use, owner, gpus.expected, only_gpu, use.origin or ev.user_frames(next(moves, ())))
    return None


def _is_split_onto(rank: Rank, device: str) -> bool:
    """One model on several GPUs is deliberate."""
    layouts = rank.placed.layouts if rank.placed else ()
    homes = ({entry.device for entry in it.entries if entry.role == "parameter"} - {"cpu", "meta"} for it in layouts)
    return any(len(devices) > 1 and device in devices for devices in homes)


@rule(
    "load-without-map-location",
    "device",
    Stage.FINISHED,
    "`torch.load` restored tensors to another rank's GPU, and the job went on.",
    severity="warning",
    order=60,
)
def loaded_onto_foreign_gpu(job: Analysis) -> Iterator[Explanation]:
    for ranks, it in _foreign_uses(job):
        if it.use.loaded and not it.use.unpickled:
            yield it.explain(ranks, f"torch.load put tensors of {who(ranks)} on {it.whose}.", MAP_LOCATION)


@rule("shared-gpu", "device", Stage.FINISHED, "Ranks ran on one GPU under gloo.", severity="warning", order=60)
def runs_on_foreign_gpu(job: Analysis) -> Iterator[Explanation]:
    for ranks, it in _foreign_uses(job):
        if it.only_gpu and not (it.use.loaded or it.use.unpickled):
            summary = f"{who(ranks, 'runs', 'run')} on {it.whose}, and {it.own_device} is not used."
            yield it.explain(ranks, summary, f"begin with {_SET_DEVICE}, and name no fixed device.")


@rule(
    "memory-on-another-gpu",
    "device",
    Stage.FINISHED,
    "A rank holds memory or a context on another rank's GPU.",
    severity="warning",
    order=60,
)
def memory_on_foreign_gpu(job: Analysis) -> Iterator[Explanation]:
    for ranks, it in _foreign_uses(job):
        if it.use.unpickled:
            yield it.explain(ranks, f"tensors inside objects put {it.held} of {who(ranks)} on {it.whose}.", SEND_ON_CPU)
        elif not (it.use.loaded or it.only_gpu):
            hint = f"call {_SET_DEVICE} before any use of CUDA, and name no fixed device."
            yield it.explain(ranks, f"{who(ranks)} held {it.held} on {it.whose}.", hint)
