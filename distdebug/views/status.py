"""One line on a job, and a word on each of its ranks."""

from distdebug.diagnose import describe, waits
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank
from distdebug.text.words import count


def title(recording: Recording) -> str:
    return f"{recording.manifest.target}: {setup(recording)}"


def setup(recording: Recording) -> str:
    groups = [group for rank in recording.ranks for group in rank.groups.values() if group.default]
    backend = f" on {groups[-1].backend}" if groups else ""
    gpus = recording.manifest.simulated_gpus
    simulated = f" with {count(gpus, 'simulated GPU')}" if gpus else ""
    return f"{count(len(recording.ranks), 'rank')}{backend}{simulated}"


def state_of(rank: Rank, recording: Recording) -> tuple[str, str]:
    """One of a few words that a page can colour by, and the detail."""
    exited = rank.exited
    if rank.error:
        return ("victim", "lost a peer") if waits.lost_its_peer(rank.error) else ("failed", rank.error.type)
    if exited and not (rank.finished and not recording.run.cell):
        return "failed", exited.signal or f"exit code {exited.code}"
    if rank.run.interrupt_failed:
        return "failed", "cannot be interrupted"
    if recording.has_ended(rank) or (recording.interrupted and not recording.closed):
        idle = (recording.run.cell or recording.interrupted) and not recording.closed
        return "done", "idle" if idle else "done"
    if rank.run.paused:
        return "paused", f"paused{describe.at(rank.sites[rank.run.paused.site])}"
    if ops := rank.waits_for:
        verb = "waited" if recording.closed else "waits"
        return "waiting", f"{verb} in {ops[0].call.op}{describe.at(ops[0].stack)}"
    if recording.closed:
        return "victim", "ended"
    return "running", "running" if rank.started else "starting"


def progress_of(rank: Rank) -> str:
    """Its optimizer step and its device."""
    steps = rank.phases.optimizer_steps
    device = rank.placed.expected if rank.placed else rank.gpu_memory[-1].device if rank.gpu_memory else ""
    return " · ".join(filter(None, (f"step {steps}" if steps else "", device or ("cpu" if rank.started else ""))))
