import re
import time
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
SAMPLES = ROOT / "tests" / "samples"

PRELUDE = """\
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""
FSDP = """\
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
mesh = init_device_mesh("cpu", (world,))
def fsdp1(module): return FullyShardedDataParallel(module, device_id=torch.device("cpu"))
def fsdp2(module): return fully_shard(module, mesh=mesh)
"""
GLOO = PRELUDE + "dist.init_process_group('gloo')\n"
CUDA = PRELUDE + "device = f'cuda:{rank}'; torch.cuda.set_device(device); dist.init_process_group('nccl')\n"
SUM = "total = torch.tensor(100.0); dist.all_reduce(total); total.item()"


def eventually(condition, timeout=30):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def printed(job, rank):
    """A rank's log without the warnings and greetings of torch's C++, which differ between its versions."""
    return re.sub(r"(?m)^(\[Gloo\] |\[rank\d+\]:\[W).*\n", "", job.logs(rank))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def marked_lines(file="train.py"):
    """The numbers of the lines that end in `# here`."""
    return {n for n, line in enumerate(Path(file).read_text().splitlines(), 1) if line.endswith("# here")}


def check(report, status, rule, ranks, *mentions):
    """The first finding is this one, points at every marked line and holds these words."""
    assert report.findings, report
    finding = report.findings[0]
    assert (report.status, finding.rule, finding.ranks) == (status, rule, ranks), report
    if Path("train.py").exists():
        assert marked_lines() <= {at.line for at in finding.locations[:4] if at.file == "train.py"}, report
    for words in mentions:
        assert words in str(finding), report
    return finding


def ok(report):
    assert (report.status, [f for f in report.findings if f.severity != "info"]) == ("ok", []), report
    return report.results


def agrees(report, steps="4 steps"):
    """`verify` found the job equal to one process. Returns the report's notes."""
    assert (report.status, report.findings) == ("ok", []), report
    assert report.notes[0].startswith(f"The job trains what one process would, in its first {steps}."), report
    return "\n".join(report.notes)
