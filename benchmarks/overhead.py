"""What the probes add to a training step and to a collective, against plain torchrun."""

import json
import statistics
import subprocess
from pathlib import Path

from kernels import free_port, show

import distdebug

ROUNDS = 7
SCRIPT = """
import json, os, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
results = {}

def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(70):
        if step == 3:
            started = time.perf_counter()
        model(torch.randn(12, 64, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (time.perf_counter() - started) / 67

def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)))

results["DDP"] = train(nn.parallel.DistributedDataParallel(transformer()))
model = transformer()
for module in (*model, model):
    fully_shard(module)
results["FSDP2"] = train(model)
one, started = torch.ones(1), time.process_time()
for _ in range(3000):
    dist.all_reduce(one)
results["all_reduce"] = (time.process_time() - started) / 3000
if dist.get_rank() == 0:
    json.dump(results, open("results.json", "w"))
dist.barrier()
os._exit(0)
"""


def plain():
    command = f"torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()} train.py"
    subprocess.run(command.split(), check=True, capture_output=True)


def probed(**options):
    assert distdebug.launch("train.py", 2, **options).wait().status == "ok"


def main():
    Path("train.py").write_text(SCRIPT)
    ways = {"torchrun": plain, "distdebug": probed, "silent checks off": lambda: probed(silent_checks="off")}
    results = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, run in ways.items():
            run()
            results[name].append(json.loads(Path("results.json").read_text()))
    for measure in ("DDP", "FSDP2"):
        print(f"Training step, {measure}, 2 ranks")
        base = statistics.median(each[measure] for each in results["torchrun"])
        for name, runs in results.items():
            seconds = [each[measure] for each in runs]
            show(f"{name} ({statistics.median(seconds) / base - 1:+.1%})", seconds)
    print("CPU time of one all_reduce on one of 2 ranks")
    for name in ("torchrun", "distdebug"):
        show(name, [each["all_reduce"] for each in results[name]], "µs")
