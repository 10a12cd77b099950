"""Ranks use each other's GPUs. The job runs, until that GPU is the first to fill up."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.rules.devices import SEND_ON_CPU, unpickled
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks, size, who

_SET_DEVICE = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'


def find(job: Analysis) -> Iterator[Finding]:
    reports = {rank.number: rank.run.gpus for rank in job.ranks if rank.run.gpus}
    if any(report.count < len(job.ranks) for report in reports.values()):
        return  # there are not enough to go round, or each rank sees only its own
    owners = {rank.gpus.expected: rank.number for rank in reversed(job.ranks) if rank.gpus}
    strays = {}
    for number, report in reports.items():
        foreign = [use for use in report.uses if owners.get(use.device, number) != number]
        if foreign := [use for use in foreign if not _is_split_onto(job.ranks[number], use.device)]:
            alone = all(use.device != report.expected for use in report.uses)
            strays[number] = (foreign[0], alone, _origin(job.ranks[number], foreign[0]))
    for ranks, (use, alone, stack) in group_ranks(strays, lambda s: (s[0].device, s[1], describe.innermost(s[2]))):
        held = f"{size(use.peak)} and a context" if use.peak else "a context"
        whose = f"{use.device}, which is rank {owners[use.device]}'s GPU"
        why = f"Each context alone takes some hundred MB there. Rank {ranks[0]}'s own is {reports[ranks[0]].expected}."
        if unpickled(stack):
            rule, hint = "memory-on-another-gpu", SEND_ON_CPU
            summary = f"tensors inside objects put {held} of {who(ranks)} on {whose}."
        elif use.loaded:
            rule, hint = "load-without-map-location", "pass map_location='cpu', or this rank's device, to torch.load."
            summary = f"torch.load put tensors of {who(ranks)} on {whose}."
        elif alone:
            rule, hint = "shared-gpu", f"begin with {_SET_DEVICE}, and name no fixed device."
            summary = f"{who(ranks, 'runs', 'run')} on {whose}, and {reports[ranks[0]].expected} is not used."
        else:
            rule, hint = (
                "memory-on-another-gpu",
                f"call {_SET_DEVICE} before any use of CUDA, and name no fixed device.",
            )
            summary = f"{who(ranks)} held {held} on {whose}."
        first_use = f"It was first used here:\n{describe.traceback(stack)}\n\n" if stack else ""
        yield Finding("device", rule, "warning", ranks, summary, first_use + why, hint, locate([(ranks, stack)]))


def _origin(rank: Rank, use: ev.GpuUse) -> ev.Stack:
    moves = (rank.sites[move.site] for move in rank.moves if move.destination == use.device)
    return use.origin or ev.user_frames(next(moves, ()))


def _is_split_onto(rank: Rank, device: str) -> bool:
    """One model on several GPUs is deliberate."""
    for layout in rank.placed.layouts if rank.placed else ():
        devices = {entry.device for entry in layout.entries if entry.role == "parameter"} - {"cpu", "meta"}
        if len(devices) > 1 and device in devices:
            return True
    return False
