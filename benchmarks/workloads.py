"""The ranks of overhead.py's jobs. They train the models that are named on the command line, a few steps at a time."""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LAYERS, WIDTH, HEAD, LENGTH = 4, 128, 32, 64


class SplitLayer(nn.Module):
    """A transformer's layer whose attention can be split by heads, which nn.MultiheadAttention's cannot."""

    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


def transformer(layers=LAYERS):
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, WIDTH // HEAD, 4 * WIDTH, 0.0, batch_first=True) for _ in range(layers))
    )


def sharded(model, mesh=None):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def training(model, sequences, backward, seed=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)

    def step():
        backward(torch.randn(sequences, LENGTH, WIDTH, generator=data))
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def ddp():
    replica = nn.parallel.DistributedDataParallel(transformer())
    return training(replica, 16, lambda batch: replica(batch).square().mean().backward())


def fsdp2():
    shard = sharded(transformer())
    return training(shard, 8, lambda batch: shard(batch).square().mean().backward())


def fsdp2_tp():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    part = nn.Sequential(*(SplitLayer() for _ in range(LAYERS)))
    plan = {"qkv": ColwiseParallel(), "out": RowwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for layer in part:
        parallelize_module(layer, mesh["tp"], plan)
    sharded(part, mesh["dp"])
    return training(part, 8, lambda batch: part(batch).square().mean().backward(), mesh["dp"].get_local_rank())


def pipeline():
    rank, stages = dist.get_rank(), dist.get_world_size()
    layers = transformer(LAYERS // stages)
    schedule = Schedule1F1B(PipelineStage(layers, rank, stages, torch.device("cpu")), 4, nn.functional.mse_loss)
    return training(layers, 24, lambda batch: schedule.step(target=batch) if rank else schedule.step(batch))


def all_reduce():
    one = torch.zeros(1)
    return lambda: dist.all_reduce(one), None


def timed(step, _optimizer, count):
    """Return the seconds of wall clock and of CPU that a step takes."""
    step()  # it refills the caches, while the timers that ran out during the job's stop go off
    dist.barrier()
    started, cpu = time.perf_counter(), time.process_time()
    for _ in range(count):
        step()
    return (time.perf_counter() - started) / count, (time.process_time() - cpu) / count


def skip(_step, optimizer, count):
    """Age the job. An update without gradients takes no time, and counts in the schedule of the checks."""
    for _ in range(count if optimizer else 0):
        optimizer.step()
    return (count,)


def main(address, *names):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    workloads = {name: globals()[name]() for name in names}
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as channel:
        connection.connect(address)
        for action, name, count in map(str.split, channel):
            print(*{"time": timed, "skip": skip}[action](*workloads[name], int(count)), file=channel, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
