"""Programs that finish but are wrong, and correct ones that look like them. Each goes after `TRAINING`."""

from helpers import FSDP

TRAINING = """\
from contextlib import nullcontext
from torch.utils.data import DistributedSampler, TensorDataset
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
data = TensorDataset(torch.randn(48, 4))
own = torch.Generator().manual_seed(rank + 1)
def batch(): return torch.randn(6, 4, generator=own)
def sgd(*modules): return torch.optim.SGD([p for m in modules for p in m.parameters()], lr=0.1, momentum=0.5)
def step(loss): optimizer.zero_grad(); loss.backward(); optimizer.step()
def train(steps=4):
    for _ in range(steps): step(model(batch()).square().mean())
"""
WRAPPED = "model = DDP(net); optimizer = sgd(model)\n"
HSDP = FSDP + "def hsdp(m): return fully_shard(m, mesh=init_device_mesh('cpu', (world, 1), mesh_dim_names='rs'))\n"
ALL = [0, 1, 2]
BUGS = {
    "module": (
        "forward-bypasses-ddp",
        ALL,
        "`0.weight` differs between ranks 0-2 after the 1st step",
        WRAPPED
        + """
step(model.module(batch()).sum())  # here""",
    ),
    "dropped wrapper": (
        "forward-bypasses-ddp",
        ALL,
        ".module",
        """DDP(net); optimizer = sgd(net)
step(net(batch()).sum())  # here""",
    ),
    "no_sync in a step that is not sampled": (
        "step-under-no-sync",
        ALL,
        "13th step",
        WRAPPED
        + """train(12)
with model.no_sync():
    step(model(batch()).sum())  # here""",
    ),
    "added": (
        "added-after-wrapping",
        ALL,
        "`3.weight`",
        """model = DDP(net)
net.append(nn.Linear(2, 2))  # here
optimizer = sgd(model); train()""",
    ),
    "unfrozen": (
        "unfrozen-after-wrapping",
        ALL,
        "`0.weight`",
        """net[0].requires_grad_(False)
model = DDP(net)  # here
net.requires_grad_(True); optimizer = sgd(model); train()""",
    ),
    "outside": (
        "outside-ddp",
        ALL,
        "`head.weight`",
        """model, head = DDP(net), nn.Linear(2, 1)
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()])  # here
step(head(model(batch())).sum())""",
    ),
    "edit": (
        "edited-in-place",
        [1],
        "before the 3rd step (it was equal after the 2nd)",
        WRAPPED
        + """train(2)
if rank == 1:
    net[2].weight.data[0, 3] += 1e-3  # here
train()""",
    ),
    "scheduler": (
        "different-learning-rates",
        [0],
        "0.01 on rank 0",
        WRAPPED
        + """
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1); train(2)
if rank == 0:
    scheduler.step()  # here
train()""",
    ),
    "clip": (
        "different-gradients",
        [0],
        "after the 1st step",
        WRAPPED
        + """model(batch()).sum().backward()
if rank == 0:
    nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # here
optimizer.step()""",
    ),
    "skip": (
        "skipped-step",
        [2],
        "3 backwards on rank 2",
        WRAPPED
        + """for n in range(4):
    optimizer.zero_grad(); model(batch()).sum().backward()
    if (rank, n) != (2, 1):
        optimizer.step()  # here""",
    ),
    "state": (
        "different-optimizers",
        [0],
        "states",
        WRAPPED
        + """train(2)
if rank == 0: optimizer.state.clear()
train()""",
    ),
    "no broadcast": (
        "different-start",
        ALL,
        "broadcast",
        """torch.manual_seed(rank); net = nn.Linear(4, 8); optimizer = sgd(net)
net(batch()).sum().backward()
for p in net.parameters(): dist.all_reduce(p.grad)
optimizer.step()""",
    ),
    "no broadcast, and a flat buffer": (
        "different-start",
        ALL,
        "broadcast",
        """torch.manual_seed(rank); net = nn.Linear(4, 8); optimizer = sgd(net)
net(batch()).sum().backward()
dist.all_reduce(torch.cat([p.grad.flatten() for p in net.parameters()]))
optimizer.step()""",
    ),
    "FSDP2 after": (
        "stale-optimizer",
        ALL,
        "`net` never trains",
        FSDP
        + """
optimizer = torch.optim.Adam(net.parameters())  # here
model = fully_shard(net, mesh=mesh)  # here
train()""",
    ),
    "FSDP1 after": ("stale-optimizer", ALL, "never trains", FSDP + "optimizer = sgd(net); model = fsdp1(net); train()"),
    "new head": (
        "stale-optimizer",
        ALL,
        "`2.weight`",
        """optimizer = sgd(net); net[2] = nn.Linear(8, 3)
model = DDP(net); train()""",
    ),
    "no sampler": (
        "same-data",
        ALL,
        "DistributedSampler",
        WRAPPED
        + """
loader = DataLoader(data, 8, shuffle=True)  # here
for (x,) in loader:  # here
    step(model(x).sum())""",
    ),
    "one seed": (
        "same-data",
        ALL,
        "seed",
        FSDP
        + """model = fsdp2(net); optimizer = sgd(model)
for _ in range(4):
    step(model(torch.randn(6, 4)).sum())  # here""",
    ),
    "no set_epoch": (
        "same-order",
        ALL,
        "set_epoch",
        WRAPPED
        + """
loader = DataLoader(data, 4, sampler=DistributedSampler(data))  # here
for epoch in range(2):
    for (x,) in loader:  # here
        step(model(x).sum())""",
    ),
    "a sampler that is given a fixed rank": (
        "same-data",
        [0, 2],
        "not the local rank",
        WRAPPED
        + """
sampler = DistributedSampler(data, rank=rank % 2)  # here
for (x,) in DataLoader(data, 4, sampler=sampler): step(model(x).sum())""",
    ),
    "same data, and a gathered loss": (
        "same-data",
        ALL,
        "sampler=",
        WRAPPED
        + """for (x,) in DataLoader(data, 8):
    loss = model(x).sum(); dist.all_gather([torch.zeros(()) for _ in range(world)], loss.detach()); step(loss)""",
    ),
    "same data, reduced by hand": (
        "same-data",
        ALL,
        "`net`",
        """optimizer = sgd(net)
for (x,) in DataLoader(data, 8):  # here
    net(x).sum().backward()
    for p in net.parameters(): dist.all_reduce(p.grad)
    optimizer.step()""",
    ),
    "same noise": (
        "same-data",
        ALL,
        "noise",
        """generator, critic = DDP(nn.Linear(3, 4)), DDP(net); optimizer = sgd(generator, critic)
for (x,) in DataLoader(data, 4, sampler=DistributedSampler(data)):
    fake = generator(torch.randn(4, 3))  # here
    step(critic(torch.cat([x, fake])).sum())""",
    ),
    "a method of the module": (
        "forward-bypasses-ddp",
        ALL,
        "one of its methods",
        WRAPPED + "train(2); step(nn.functional.linear(batch(), net[0].weight).sum())",
    ),
    "one of two models bypassed": (
        "forward-bypasses-ddp",
        ALL,
        "`.module`",
        """generator, critic = DDP(nn.Linear(4, 4)), DDP(net); first, second = sgd(critic), sgd(generator)
fake = generator.module(batch())  # here
critic(fake.detach()).sum().backward(); first.step()
critic(fake).sum().backward()
second.step()""",
    ),
    "never wrapped": (
        "outside-ddp",
        ALL,
        "a model of its own",
        """torch.manual_seed(rank); model = nn.Linear(4, 2); optimizer = sgd(model)
for (x,) in DataLoader(data, 4, sampler=DistributedSampler(data)): step(model(x).sum())""",
    ),
    "HSDP from different seeds": (
        "different-start",
        ALL,
        "fully_shard",
        HSDP + "torch.manual_seed(rank); model = hsdp(nn.Linear(4, 2)); optimizer = sgd(model); train()",
    ),
    "max_norm": (
        "edited-in-place",
        ALL,
        "perhaps at",
        """
model = DDP(nn.Embedding(3, 8, max_norm=0.1))  # here
optimizer = sgd(model); step(model(torch.tensor([rank])).sum())""",
    ),
    "new head of another depth": (
        "stale-optimizer",
        ALL,
        "never train:",
        """optimizer = sgd(net); net[2] = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3))
model = DDP(net); train()""",
    ),
    "divergence": (
        "non-finite",
        ALL,
        "lower the learning rate",
        WRAPPED + "train(1); optimizer.param_groups[0]['lr'] = 1e30; train()",
    ),
    "0/0": (
        "non-finite",
        [1],
        "rank 1, in the 19th step, in the loss",
        WRAPPED
        + """train(18)
loss = model(batch()).mul(rank != 1).sum() / (rank != 1)  # here
loss.backward(); optimizer.step(); train()""",
    ),
    "input": (
        "non-finite",
        [2],
        "in the input `input`",
        WRAPPED
        + """x = batch(); x[3, 1] = torch.nan if rank == 2 else 0
step(model(x).sum())  # here""",
    ),
    "layer": (
        "non-finite",
        [0],
        "step, in `1`",
        """class Root(nn.Module):
    def forward(self, x): return (x.abs() + (1 if rank else -9)).sqrt()
net[1] = Root(); model = DDP(net); optimizer = sgd(model); train()""",
    ),
    "backward": (
        "non-finite",
        [1],
        "in the backward, at the gradient of `2.bias`",
        WRAPPED
        + """train(2)
step(model(batch()).mul(rank != 1).square().sum().sqrt()); train()""",
    ),
    "sharded backward": (
        "non-finite",
        [1],
        "in the backward",
        FSDP
        + """model = fsdp2(net); optimizer = sgd(model)
step(model(batch()).mul(rank != 1).square().sum().sqrt()); train()""",
    ),
    "optimizer": (
        "non-finite",
        ALL,
        "in the parameter",
        """model = DDP(net)
optimizer = torch.optim.Adam(model.parameters(), eps=0); step(model(batch()).sum() * 0); train()""",
    ),
    "two forwards, then two backwards, in a step that is not sampled": (
        "backward-not-reduced",
        ALL,
        "only in the first backward",
        WRAPPED
        + """train(12); first, second = model(batch()).sum(), model(batch()).sum(); first.backward()
second.backward()  # here
nn.utils.clip_grad_norm_(net.parameters(), 1.0); optimizer.step(); train(3)""",
    ),
    "no_sync in the last micro-batch": (
        "step-under-no-sync",
        ALL,
        "no_sync",
        WRAPPED
        + """for n in range(2):
    with model.no_sync() if n else nullcontext(): model(batch()).sum().backward()
nn.utils.clip_grad_norm_(net.parameters(), 1.0); optimizer.step()""",
    ),
    "rates that differ only between two checks": (
        "different-learning-rates",
        [1],
        "equal again",
        WRAPPED
        + """for n in range(16):
    optimizer.param_groups[0]["lr"] = 0.01 if (rank, n) == (1, 13) else 0.1  # here
    train(1)""",
    ),
    "an unseeded head": (
        "outside-ddp",
        ALL,
        "not copied from rank 0",
        """torch.seed(); model = DDP(net)
head = nn.Linear(2, 1)  # here
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()])
step(head(model(batch())).sum())""",
    ),
    "one of two optimizers never steps": (
        "never-stepped",
        ALL,
        "`head` does not learn",
        WRAPPED
        + """head = DDP(nn.Linear(2, 1))
second = torch.optim.SGD(head.parameters())  # here
for _ in range(4): step(head(model(batch())).sum())""",
    ),
    "gradients set to zero": (
        "gradients-cleared",
        ALL,
        "`model` does not learn",
        WRAPPED
        + """for _ in range(3):
    model(batch()).sum().backward()
    model.zero_grad(set_to_none=False)  # here
    optimizer.step()""",
    ),
    "a filter that leaves no key": (
        "weights-not-loaded",
        ALL,
        "is empty",
        "net.load_state_dict({k: v for k, v in DDP(net).state_dict().items() if k in net.state_dict()}, False)  # here",
    ),
    "a checkpoint of a compiled layer": (
        "weights-not-loaded",
        ALL,
        'key.replace("0._orig_mod.", "0.", 1)',
        "net.load_state_dict({k.replace('0.', '0._orig_mod.'): v for k, v in net.state_dict().items()}, strict=False)",
    ),
    "set_epoch on one rank": (
        "different-shuffles",
        ALL,
        "epoch is 1 on rank 0",
        """sampler = DistributedSampler(data)
if rank == 0:
    sampler.set_epoch(1)  # here
list(DataLoader(data, 4, sampler=sampler))""",
    ),
}
CORRECT = {
    "loads that skip keys on purpose": """state = net.state_dict()
net.load_state_dict({"0.weight": state["0.weight"], "head.bias": state["2.bias"]}, strict=False)
for shard in ({"9.bias": state["2.bias"]}, state, {"8.bias": state["2.bias"]}): net.load_state_dict(shard, strict=False)
if net.load_state_dict(DDP(net).state_dict(), strict=False).missing_keys: net.load_state_dict(state)""",
    "clipping that sees whole gradients": FSDP
    + """model = fsdp1(net); model(batch()).sum().backward(); model.clip_grad_norm_(0.1)
nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
for other in (fsdp2(nn.Linear(4, 4)), DDP(nn.Linear(4, 4))):
    other(batch()).sum().backward(); nn.utils.clip_grad_norm_(other.parameters(), 0.1)""",
    "steps that come late, by hand, or on gradients that were put back": WRAPPED
    + """for _ in range(5): model(batch()).sum().backward()
optimizer.step(); unused = sgd(model)
for _ in range(5):
    model(batch()).sum().backward()
    for p in net.parameters(): p.data -= 0.01 * p.grad
optimizer = sgd(model)
for n in range(5):
    model(batch()).sum().backward(); kept = [p.grad for p in net.parameters()]; optimizer.zero_grad()
    for p, grad in zip(net.parameters(), kept): p.grad = grad if n > 2 else None
    optimizer.step()""",
    "workers that split a stream, or yield one constant": """class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows): self.rows = rows
    def __iter__(self): return iter(self.rows[torch.utils.data.get_worker_info().id :: 2])
for rows in ([(torch.ones(1), str(n)) for n in range(8)], torch.ones(8)):
    list(DataLoader(Stream(rows), num_workers=2))""",
    "a seed for each set of samplers, and turns at a few batches": WRAPPED
    + """list(DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0, seed=rank)))
pool = torch.randn(7, 6, 4)
for n in range(16): step(model(pool[(n * world + rank) % 7]).sum())""",
    "a head for each rank": WRAPPED
    + """torch.manual_seed(rank); head = nn.Linear(2, 1); own_optimizer = sgd(head)
for _ in range(4): step(head(model(batch())).sum()); own_optimizer.step()""",
    "batch norm": "net.insert(1, nn.BatchNorm1d(8)); model = DDP(net, broadcast_buffers=False)\n"
    "optimizer = sgd(model); train()",
    "frozen": "net[0].requires_grad_(False)\n" + WRAPPED + "train()",
    "FSDP1": FSDP + "net[2].bias.data.zero_(); model = FullyShardedDataParallel(net, use_orig_params=True)\n"
    "optimizer = sgd(model); train()",
    "FSDP2": FSDP + "fsdp2(net[0]); model = fsdp2(net); optimizer = sgd(model); train()",
    "tensor parallel": FSDP
    + """from torch.distributed.tensor.parallel import *
net = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4))
model = parallelize_module(net, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()}); optimizer = sgd(model)
for _ in range(4): step(model(torch.randn(6, 4)).square().sum())""",
    "experts from one seed": """from torch.distributed.nn.functional import all_gather
model, expert = DDP(net), nn.Linear(2, 2); optimizer = sgd(model, expert)
for _ in range(4): step(expert(torch.cat(all_gather(model(batch())))).mul(rank).sum())""",
    "accumulation": WRAPPED
    + """for n in range(12):
    with model.no_sync() if n % 3 < 2 else nullcontext(): model(batch()).sum().backward()
    if n % 3 == 2: optimizer.step(); optimizer.zero_grad()""",
    "GradScaler": WRAPPED
    + """scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
for _ in range(12):
    optimizer.zero_grad(); scaler.scale(model(batch()).square().sum()).backward()
    scaler.step(optimizer); scaler.update()
assert scaler.get_scale() < 2.0**127 and optimizer.state""",
    "handled NaN": WRAPPED
    + """for n in range(6):
    optimizer.zero_grad(); model(batch()).sum().mul(torch.nan if (rank, n) == (1, 2) else 1).backward()
    if all(p.grad.isfinite().all() for p in net.parameters()): optimizer.step()""",
    "join": WRAPPED
    + """for epoch in range(2):
    with model.join(): train(2 + rank)""",
    "evaluation": WRAPPED
    + """evaluation = DataLoader(data, 4, sampler=DistributedSampler(data))
for epoch in range(3):
    train()
    with torch.no_grad(): [model(x) for (x,) in (*DataLoader(data, 8), *evaluation)]""",
    "set_epoch after a peek": WRAPPED
    + """loader = DataLoader(data, 4, sampler=DistributedSampler(data)); next(iter(loader))
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for (x,) in loader: step(model(x).sum())""",
    "one epoch for each of several models": """loader = DataLoader(data, 4, sampler=DistributedSampler(data))
for trial in range(2):
    model = DDP(nn.Linear(4, 2)); optimizer = sgd(model)
    for (x,) in loader: step(model(x).sum())""",
    "ZeRO": """from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(net); optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam); train()""",
    "local SGD": WRAPPED
    + """for _ in range(2):
    with model.no_sync(): train(3)
    for p in net.parameters(): dist.all_reduce(p.data); p.data /= world""",
    "gradients reduced by hand": """optimizer = sgd(net)
for _ in range(4):
    optimizer.zero_grad(); net(batch()).sum().backward()
    for p in net.parameters(): dist.all_reduce(p.grad)
    optimizer.step()""",
    "a model for each rank": "model, optimizer = net, sgd(net); train(); dist.barrier()",
    "replicas in a subgroup": """groups = [dist.new_group([0, 1]), dist.new_group([2])]
model = DDP(net, process_group=groups[rank // 2]); optimizer = sgd(model); train()""",
    "rank 0 evaluates other weights at the end": WRAPPED + "train()\nif rank == 0: net[0].weight.data.zero_()",
    "a head that is never called, and a teacher": """model = DDP(net)
unused, teacher = nn.Embedding(2, 2), nn.Linear(4, 2)
optimizer = sgd(model, unused)
for _ in range(3): x = batch(); step((model(x) - teacher(x)).square().sum())""",
    "HSDP": HSDP + "model = hsdp(net); optimizer = sgd(model); train()",
    "an optimized input": WRAPPED
    + """delta = torch.zeros(6, 4, requires_grad=True); attack = torch.optim.SGD([delta])
net(batch() + delta).sum().backward(); attack.step(); train()""",
    "an inner loop on copies": WRAPPED
    + """import copy
for _ in range(3):
    fast = copy.deepcopy(net); inner = sgd(fast); fast(batch()).sum().backward(); inner.step(); train(1)""",
    "a sweep of rates": """optimizer = torch.optim.SGD(net.parameters(), lr=0.1**rank)
for (x,) in DataLoader(data, 4, sampler=DistributedSampler(data)): step(net(x).sum())
dist.barrier()""",
    "an ensemble": """torch.manual_seed(rank); net = nn.Linear(4, 2); optimizer = sgd(net)
for (x,) in DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0)): step(net(x).sum())
dist.barrier()""",
    "federated averaging": """optimizer = sgd(net)
for (x,) in DataLoader(data, 4, sampler=DistributedSampler(data)): step(net(x).sum())
dist.all_gather_object([None] * world, net.state_dict())""",
    "a weight that holds -inf": """net[2].bias.data[1] = -torch.inf; model = DDP(net); optimizer = sgd(model)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
for _ in range(12):
    optimizer.zero_grad(); scaler.scale(model(batch())[:, 0].square().sum()).backward()
    scaler.step(optimizer); scaler.update()
assert scaler.get_scale() < 2.0**127 and optimizer.state""",
    "closure": """model = DDP(net); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def closure(): optimizer.zero_grad(); model(batch()).sum().backward()
for _ in range(3): optimizer.step(closure)""",
}
