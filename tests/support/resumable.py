"""A torchrun script that saves after step 42 of 50. Words in its arguments choose a layout, a resume and mistakes."""

import copy
import itertools
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

has = set(sys.argv[1:]).__contains__
SAVE, LAST, PER_EPOCH = 42, 50, 8
MICRO = 2 if has("accumulate") else 1
SHARDED = has("fsdp1") or has("fsdp2") or has("tp")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device(f"cuda:{rank}" if has("cuda") else "cpu")
dist.init_process_group("gloo")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(6, 6).requires_grad_(False)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.norm = nn.Identity() if SHARDED else nn.BatchNorm1d(6)
        self.drop = nn.Dropout(0 if has("no-dropout") else 0.2)
        self.head, self.tail = nn.Linear(6, 6), nn.Linear(6, 7 if has("wider") else 6)

    def forward(self, x):
        return self.tail(self.head(self.drop(self.norm(self.down(self.up(self.fixed(x)).relu())))))[:, :6]


torch.manual_seed(int(has("other-seed")) + 2 * has("resume"))
net = Net().to(device)
if has("renamed"):
    net._modules = {"top" if name == "head" else name: part for name, part in net._modules.items()}
    vars(net)["head"] = net.top
ema = copy.deepcopy(net)
if has("fsdp1"):
    model = FullyShardedDataParallel(net, device_id=device, use_orig_params=True)
elif has("fsdp2"):
    model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))
elif has("tp"):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(net, init_device_mesh("cpu", (world,)), plan)
else:
    model = DistributedDataParallel(net)
trained = [each for each in model.parameters() if each.requires_grad]
if has("zero"):
    optimizer = ZeroRedundancyOptimizer(trained, torch.optim.Adam, lr=0.01)
else:
    optimizer = torch.optim.Adam(trained[: -1 if has("two") else None], lr=0.01, foreach=False)
other = torch.optim.SGD(trained[-1:], lr=0.01, momentum=0.9) if has("two") else None
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, enabled=has("amp") or has("overflow"))
shadow = {} if SHARDED else {name: each.detach().clone() for name, each in net.named_parameters()}
seed = 0 if has("tp") else rank
torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
noise = torch.Generator().manual_seed(seed)
data = torch.randn(PER_EPOCH * MICRO * 4 * world, 6, generator=torch.Generator().manual_seed(0))
sampler = DistributedSampler(data, rank=seed)
loader = DataLoader(data, batch_size=4, sampler=sampler, generator=None if has("loader-draws") else torch.Generator())


def save():
    mine = (torch.get_rng_state(), np.random.get_state(), random.getstate(), noise.get_state())
    states = [None] * world
    dist.all_gather_object(states, mine)
    state = {"generators": states, "scheduler": scheduler.state_dict(), "scaler": scaler.state_dict()}
    if has("zero"):
        optimizer.consolidate_state_dict()
    if SHARDED:
        parts = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(parts, checkpoint_id="shards")
    elif rank == 0:
        state |= {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "ema": ema.state_dict()}
        state |= {"shadow": shadow, "other": other and other.state_dict()}
    if rank == 0:
        torch.save(state, "checkpoint.pt")


def restore():
    state = torch.load("checkpoint.pt", map_location="cpu", weights_only=False)
    if SHARDED:
        parts = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        wanted = {"model": parts["model"]} if has("no-optimizer") else parts
        dcp.load(wanted, checkpoint_id="shards")
        set_state_dict(model, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"])
    else:
        restore_replicas(state)
    if not has("no-scheduler"):
        scheduler.load_state_dict(state["scheduler"])
    if not has("no-scaler"):
        scaler.load_state_dict(state["scaler"])
    of_torch, of_numpy, of_random, of_noise = state["generators"][0 if has("rank-0-rng") else rank]
    has("no-torch-rng") or torch.set_rng_state(of_torch)
    has("no-numpy-rng") or np.random.set_state(of_numpy)
    has("no-python-rng") or random.setstate(of_random)
    has("no-generator") or noise.set_state(of_noise)
    if has("frozen"):
        net.head.bias.register_hook(torch.zeros_like)
    return SAVE - has("repeat")


def restore_replicas(state):
    weights = state["model"]
    if has("half"):
        weights = {key: it.bfloat16() if it.is_floating_point() else it for key, it in weights.items()}
    lost = "up." if has("lax") else "fixed." if has("no-frozen") else "norm.running" if has("no-buffers") else "-"
    if rank == 0 or not has("rank-0-weights"):
        net.load_state_dict({key: it for key, it in weights.items() if not key.startswith(lost)}, strict=False)
    if has("no-count"):
        for each in state["optimizer"]["state"].values():
            each["step"] *= 0
    if has("no-optimizer"):
        state["optimizer"]["state"] = {}
    optimizer.load_state_dict(state["optimizer"])
    if other and not has("no-other"):
        other.load_state_dict(state["other"])
    ema.load_state_dict(net.state_dict() if has("no-ema") else state["ema"])
    if not has("no-shadow"):
        shadow.update({name: each.to(device) for name, each in state["shadow"].items()})


def batches(done):
    for epoch in itertools.count(done // PER_EPOCH):
        sampler.set_epoch(epoch - (has("wrong-epoch") and done > 0))
        skipped = 0 if has("no-position") else max(done - epoch * PER_EPOCH, 0) * MICRO
        yield from itertools.islice(loader, skipped, None)


def train(done):
    stream = batches(done)
    model.train(not has("eval"))
    for step in range(done + 1, (SAVE if has("stop") else LAST) + 1):
        for batch in itertools.islice(stream, MICRO - has("short")):
            noisy = batch + 0.1 * (torch.randn(4, 6, generator=noise) + np.random.rand() + random.random())
            with torch.autocast("cpu", torch.float16, enabled=has("amp")):
                output = model(noisy.to(device))
            loss = (output.float() - batch.to(device)).square().mean() * (1 + has("heavier"))
            if has("overflow") and step == SAVE:
                loss = loss * torch.inf
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if other:
            other.step()
        model.zero_grad()
        scheduler.step()
        with torch.no_grad():
            for name, average in () if SHARDED else ema.named_parameters():
                average.lerp_(net.get_parameter(name), 0.1)
                shadow[name].lerp_(net.get_parameter(name), 0.2)
        if step == SAVE and not has("resume"):
            save()


train(restore() if has("resume") else 0)
dist.barrier()
