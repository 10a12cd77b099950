"""A small training script, with a switch for each way to parallelise it, each trap and each bug that `verify` knows.

It is run as `training_switches.py SWITCH ...`. The comment at the end of a line names the bugs that it is to blame for.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

SWITCHES = set(sys.argv[1:])


def on(*switches):
    return not SWITCHES.isdisjoint(switches)


dist.init_process_group("nccl" if on("gpus") else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", rank % torch.cuda.device_count()) if on("gpus") else torch.device("cpu")
if on("gpus"):
    torch.cuda.set_device(device)
if not on("unseeded"):
    torch.manual_seed(0)
FEATURES, LABELS = torch.randn(96, 8), torch.randint(4, (96,))
if on("ignored", "counted"):
    LABELS[torch.rand(96) < 0.25] = -100


class Samples(Dataset):
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return FEATURES[index] + (torch.randn(8) if on("augmented") else 0), LABELS[index]


def masking(samples):
    x, y = default_collate(samples)
    return x * (torch.rand_like(x) > 0.2), y


def summing(_, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)  # summing-hook
    return work.get_future().then(lambda done: done.value()[0])


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not on("no-input-reduce"):
            dist.all_reduce(gradient)
        return gradient


class SplitByHand(nn.Module):
    """The gate and the value are fused in one weight."""

    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter((torch.randn(2, 16, 16) / 4).chunk(world, 1)[rank].flatten(0, 1).clone())
        self.down = nn.Parameter((torch.randn(16, 16) / 4).chunk(world, 1)[rank].clone())

    def forward(self, x):
        gate, value = functional.linear(Copy.apply(x), self.fused).chunk(2, -1)
        mine = functional.linear(gate.sigmoid() * value, self.down)
        total = mine.detach().clone()
        dist.all_reduce(total)  # no-input-reduce
        return mine - mine.detach() + total


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.norm = nn.BatchNorm1d(16) if on("batchnorm") else nn.LayerNorm(16)
        layers = nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.5 * on("dropout")), nn.Linear(32, 16)
        self.block = SplitByHand() if on("split") else nn.Sequential(*layers)
        self.heads = nn.ModuleList(nn.Linear(16, 4) for _ in range(1 + on("own-heads")))

    def forward(self, x):
        hidden = self.block(self.norm(self.embed(x)))
        if on("noisy-forward"):
            hidden = hidden + torch.randn_like(hidden)
        if on("shuffled-forward"):
            hidden = hidden + hidden[torch.randperm(len(hidden))]
        return self.heads[rank * on("own-heads")](hidden)


model = Net().to(device)
sharing = world if on("split") else min(world, 2) if on("tp") else 1
replicas = world // sharing
mesh = init_device_mesh(device.type, (replicas, sharing), mesh_dim_names=("dp", "tp"))
if on("tp"):
    parallelize_module(model.block, mesh["tp"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
if on("fsdp2"):
    for module in (model.block, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16 if on("mixed") else None))
elif on("fsdp1"):
    model.block = FullyShardedDataParallel(model.block, use_orig_params=on("orig"), device_id=device)
    model = FullyShardedDataParallel(model, use_orig_params=on("orig"), device_id=device)
elif not on("tp", "split", "by-hand"):
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=on("own-heads"))
if on("summing-hook"):
    model.register_comm_hook(None, summing)
if on("reinitialised"):
    model.embed.reset_parameters()
if on("compiled"):
    model = torch.compile(model)

settings = {"lr": 0.01 * (world if on("lr-scaled") else 1), "weight_decay": 0.1 * (world if on("decay") else 1)}
if on("zero"):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
else:
    optimizer = torch.optim.AdamW(model.parameters(), **settings, foreach=False)
if on("state-made"):
    get_optimizer_state_dict(model, optimizer)
sampler = DistributedSampler(Samples(), replicas, rank // sharing)
options = {"collate_fn": masking if on("masked") else None, "num_workers": 2 * on("workers")}
loader = DataLoader(sampler.dataset, batch_size=6, sampler=sampler, **options)
k = 2 if on("accumulate") else 4 // world if on("derived") else 1
length = len(loader) // k // (world if on("short-schedule") else 1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)  # short-schedule
scaler = torch.amp.GradScaler(device.type, enabled=on("scaler"))
torch.manual_seed(rank // sharing)


def batches():
    while True:
        if on("drawn"):
            yield torch.randn(6, 8), torch.randint(4, (6,))
        elif on("own-slices"):
            yield FEATURES[6 * rank : 6 * rank + 6], LABELS[6 * rank : 6 * rank + 6]
        else:
            yield from loader


def loss_of(x, y):
    with torch.autocast(device.type, torch.bfloat16, enabled=on("bf16")):
        logits = model(x).float()
    if on("gathered"):
        return torch.cat(differentiable.all_gather(logits)).var(0).mean()
    if on("batch-variance"):
        return logits.var(0).mean()
    if on("counted"):
        dist.all_reduce(count := (y != -100).sum())
        return functional.cross_entropy(logits, y, reduction="sum") * world / count
    if on("summed", "over-constant"):
        return functional.cross_entropy(logits, y, reduction="sum") / (6 if on("over-constant") else 1)  # summed
    loss = functional.cross_entropy(logits, y)  # ignored
    if on("times-world"):
        loss = loss * world  # times-world
    if on("shared-penalty"):
        loss = loss + sum(parameter.square().sum() for parameter in model.parameters()) / world  # shared-penalty
    return loss


def clip():
    if on("fsdp1") and not on("plain-clip"):
        model.clip_grad_norm_(0.01)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # plain-clip early-clip micro-clip


if on("evaluated") and rank == 0:
    with torch.no_grad():
        model.module(next(batches())[0])
for i, (x, y) in zip(range(1, 100), batches(), strict=False):
    x, y = x.to(device), y.to(device)
    if on("noise"):
        x = x + torch.randn_like(x)
    if on("cleared"):
        optimizer.zero_grad()  # cleared
    for part, labels in zip(x.chunk(2), y.chunk(2), strict=True) if on("sliced") else [(x, y)]:
        loss = loss_of(part, labels) / (1 if on("undivided") else 2 if on("sliced") else k)  # twice
        scaler.scale(loss / k if on("twice") else loss).backward()  # batch-variance
    if on("micro-clip"):
        clip()
    if i % k and not (on("short-epoch") and i == 3):
        continue
    scaler.unscale_(optimizer)
    if on("early-clip"):
        clip()
    for parameter in model.parameters() if on("by-hand") else ():
        dist.all_reduce(parameter.grad)  # unaveraged
    for parameter in model.parameters() if on("by-hand", "divided-again") and not on("unaveraged") else ():
        parameter.grad /= world  # divided-again
    if on("clip", "plain-clip"):
        clip()
    if on("zeroed"):
        optimizer.zero_grad(set_to_none=False)  # zeroed
    scaler.step(optimizer)  # decay
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
