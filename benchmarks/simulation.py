"""What simulated GPUs cost over the plain CPU. It is CPU time, so other work on the machine matters little."""

import statistics

from harness import show

import distdebug

TURNS = 10
BATCHES = ((8, 128), (4, 32))
SETUP = """
import time, torch
from torch import nn
from torch.distributed.fsdp import fully_shard

device = "cuda" if torch.cuda.is_available() else "cpu"

def trainer(wrap):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = wrap(nn.TransformerEncoder(layer, 4).to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds_a_step(batch):
        started = time.process_time()
        model(torch.randn(*batch, 256).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - started

    return seconds_a_step

def sharded(model):
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)

trainers = {"DDP": trainer(nn.parallel.DistributedDataParallel), "FSDP2": trainer(sharded)}
"""


def main():
    print("CPU time of a training step at d_model 256, on each of 2 ranks")
    with (
        distdebug.start(2, env={"CUDA_VISIBLE_DEVICES": ""}) as plain,
        distdebug.start(2, simulate_gpus=2) as simulated,
    ):
        for job in (plain, simulated):
            report = job.run(SETUP)
            assert report.status == "ok", report
        for name in ("DDP", "FSDP2"):
            for batch in BATCHES:
                code, label = f"trainers[{name!r}]({batch})", f"{name}, {batch[0]} sequences of {batch[1]}"
                turns = [
                    [statistics.mean(job.run(code).results.values()) for job in (plain, simulated)]
                    for _ in range(1 + TURNS)
                ][1:]  # the first warms up
                show(f"{label}: plain CPU", [before for before, _ in turns])
                show(f"{label}: simulated", [after / before for before, after in turns], "x")
