"""Starting ranks and running a trivial cell, beside the other ways to do so from a notebook."""

from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harness import TORCHRUN, Kernel, free_port, show, timed

ROUNDS = 3
RELAUNCHES = 3
TURNS = 25
CELLS = 20
STEP = """
def step():
    import torch, torch.distributed as dist, loopback
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    model(torch.ones(8)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    dist.barrier()
"""
# Each gives four fresh ranks, and waits for their step.
LAUNCHES = {
    "distdebug": "import distdebug\nassert distdebug.launch(step, 4).wait().status == 'ok'",
    "accelerate": """
import os, loopback
os.environ["ACCELERATE_USE_CPU"] = "1"
from accelerate import notebook_launcher
notebook_launcher(step, num_processes=4, master_addr="127.0.0.1", use_port="{port}")""",
    "torch": """
import subprocess
command = [*{torchrun}, "--nproc-per-node=4", "--master-port={port}", "step.py"]
subprocess.run(command, check=True, capture_output=True)""",
    "ipyparallel": """
import ipyparallel
cluster = ipyparallel.Cluster(n=4, controller_ip="127.0.0.1")
client = cluster.start_and_connect_sync(activate=True)
for rank in range(4):
    client[rank].execute(f"import os; os.environ.update(RANK='{{rank}}', WORLD_SIZE='4', MASTER_PORT='{port}')")
client[:].apply_sync(step)""",
}
NAMES = {"accelerate": "notebook_launcher", "torch": "torchrun", "jupyter_distributed": "jupyter-distributed"}
PROXY = "jupyter_distributed.kernel"


def launches(peer):
    """The seconds of a first launch in a new kernel, and of those after it. Clean-up is not timed."""
    seconds = []
    if peer == "jupyter_distributed":  # its ranks are the kernel, so each launch is a restart
        kernels = []

        def launch():
            kernels.append(Kernel(PROXY, JUPYTER_DISTRIBUTED_WORLD_SIZE="4"))
            kernels[-1].run(STEP + "step()")

        for _ in range(2):
            seconds.append(timed(launch))
            kernels[-1].__exit__()
        return seconds
    with Kernel() as kernel:
        kernel.run(STEP)
        for _ in range(1 + (RELAUNCHES if peer in ("distdebug", "accelerate") else 1)):
            seconds.append(kernel.time(LAUNCHES[peer].format(port=free_port(), torchrun=TORCHRUN)))
            kernel.run("cluster.stop_cluster_sync()" if peer == "ipyparallel" else "pass")
    return seconds


@contextmanager
def trivial_cell(peer):
    """Yields a function that times one."""
    start = "import ipyparallel\ncluster = ipyparallel.Cluster(n=2, controller_ip='127.0.0.1')\n"
    setup, magic = {
        "distdebug": ("%load_ext distdebug\n%distdebug start -n 2", "%%ranks\n"),
        "ipyparallel": (start + "client = cluster.start_and_connect_sync(activate=True)", "%%px\n"),
    }.get(peer, ("pass", ""))
    proxied = peer == "jupyter_distributed"
    with Kernel(PROXY, JUPYTER_DISTRIBUTED_WORLD_SIZE="2") if proxied else Kernel() as kernel:
        kernel.run(setup)
        yield partial(kernel.time, magic + "x = 1")
        kernel.run("cluster.stop_cluster_sync()" if peer == "ipyparallel" else "pass")


def trivial_cells(peers):
    """The first turn only warms up."""
    with ExitStack() as stack:
        cells = {peer: stack.enter_context(trivial_cell(peer)) for peer in peers}
        turns = [{peer: [cell() for _ in range(CELLS)] for peer, cell in cells.items()} for _ in range(1 + TURNS)]
    return {peer: [seconds for turn in turns[1:] for seconds in turn[peer]] for peer in peers}


def main():
    Path("step.py").write_text(STEP + "step()\nimport os\nos._exit(0)  # torch's teardown is flaky\n")
    peers = [peer for peer in (*LAUNCHES, "jupyter_distributed") if find_spec(peer)]
    # In turns, so that a machine which slows down does so for all.
    rounds = [{peer: launches(peer) for peer in peers} for _ in range(ROUNDS)]
    print("Cold start through one DDP and Adam step, 4 ranks")
    for peer in peers:
        show(NAMES.get(peer, peer), [each[peer][0] for each in rounds], "s")
    print("Relaunch through the same step")
    for peer in peers:
        show(NAMES.get(peer, peer), [seconds for each in rounds for seconds in each[peer][1:]], "s")
    print("Trivial cell, 2 ranks")
    lasting = [peer for peer in peers if peer not in ("accelerate", "torch")]
    for peer, seconds in trivial_cells(["a bare kernel", *lasting]).items():
        show(NAMES.get(peer, peer), seconds)
