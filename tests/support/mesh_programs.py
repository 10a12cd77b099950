"""Cells for four ranks on a 2x2 mesh: wrong ones, and correct ones that look like them. Each runs after `SETUP`."""

SETUP = """\
import gc, torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import *
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
dp, tp = mesh.get_coordinate()
tp_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
dp_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
data = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
def net(seed=0, first=None):
    torch.manual_seed(seed)
    return nn.Sequential(first or nn.Linear(8, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh())
def split(model, **plan):
    return parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()} | plan)
def both(model): return fully_shard(split(model), mesh=mesh["dp"])
def hybrid(model): return FSDP(model, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
def batches(seed, *shape): return torch.randn(3, *shape or (4, 8), generator=torch.Generator().manual_seed(seed))
def loader(count, index): return DataLoader(data, 4, sampler=DistributedSampler(data, count, index))
def train(model, batches, reduce_in=None):
    gc.collect()  # while earlier cells' models live, parameters are named with their model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for p in model.parameters() if reduce_in else ():
            dist.all_reduce(p.grad.to_local() if isinstance(p, DTensor) else p.grad, group=reduce_in)
        optimizer.step()
def staged(model, batches, reduce_in=None):  # a pipeline along the mesh's second dimension
    stage = PipelineStage(model, tp, 2, "cpu", group=mesh["tp"].get_group())
    schedule, optimizer = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss()), torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        schedule.step(*[x][tp:], target=x)
        for p in model.parameters() if reduce_in else ():
            dist.all_reduce(p.grad, group=reduce_in)
        optimizer.step()
class ByHand(nn.Sequential):
    def forward(self, x): return all_reduce(super().forward(x), group=tp_group)
def by_hand(*layers):
    torch.manual_seed(tp)
    return DDP(ByHand(*layers or (nn.Linear(8, 16), nn.Linear(16, 8))), process_group=dp_group)
"""
ALL = [0, 1, 2, 3]
DP_RANK = 'mesh["dp"].get_local_rank()'
BUGS = {
    "seeded by the global rank": (
        "train(both(net()), batches(rank))",
        ("different-batches", ALL, "within the tp group of ranks 0-1", f"`seed + {DP_RANK}`"),
    ),
    "sampled by the global rank": (
        "train(both(net()), loader(4, rank))",
        ("different-batches", ALL, f'DistributedSampler(dataset, mesh["dp"].size(), {DP_RANK})'),
    ),
    "different prompts": (
        "with torch.no_grad(): split(net()).eval()(batches(rank // 3)[0])",
        ("different-batches", [2, 3], "within the tp group of ranks 2-3", DP_RANK),
    ),
    "one seed for all": (
        "train(both(net()), batches(0))",
        ("same-data", ALL, "replicas along dp", "ranks 0, 2; ranks 1, 3", f"`seed + {DP_RANK}`"),
    ),
    "one sampler for all": ("train(both(net()), loader(1, 0))", ("same-data", ALL, DP_RANK)),
    "only the last two ranks alike": ("train(DDP(net()), batches(min(rank, 2)))", ("same-data", [2, 3])),
    "hand-made, seeded by the global rank": (
        "train(by_hand(), batches(rank))",
        ("different-batches", ALL, "it is a guess", "dist.get_rank(dp_group)"),
    ),
    "hand-made, one seed for all": ("train(by_hand(), batches(0))", ("same-data", ALL, "dist.get_rank(dp_group)")),
    "outside the plan, built apart": (
        "train(both(net(rank)), batches(dp))",
        ("outside-the-plan", ALL, "`0.weight` differs along tp", "began with different values"),
    ),
    "outside the plan, with dropout": (
        "model = both(net(first=nn.Sequential(nn.LayerNorm(8), nn.Dropout())))\n"
        "torch.manual_seed(rank); train(model, batches(dp))",
        ("outside-the-plan", ALL, "the input of `model.1`", "Dropout"),
    ),
    "outside the plan, on a part of the heads": (
        "model = net(); model[2] = nn.LayerNorm(8); train(both(model), batches(dp))",
        ("outside-the-plan", ALL, "`2.weight` differs along tp", "SequenceParallel"),
    ),
    "replicated on trust": (
        "model = both(net()); model[3].bias.data.to_local().add_(tp); train(model, batches(dp))",
        ("different-start", ALL, "`3.bias` differs along tp", "Replicate()"),
    ),
    "nothing along dp": ("train(split(net()), batches(dp))", ("outside-ddp", ALL, 'mesh=mesh["dp"]')),
    "stages with nothing along dp": (
        "staged(net(tp), batches(dp))",
        ("outside-ddp", ALL, "differs along dp", "before you make the stage", 'mesh=mesh["dp"]'),
    ),
    "HSDP in FSDP2": (
        "train(fully_shard(net(rank), mesh=mesh), batches(rank))",
        ("different-start", ALL, "along dp"),
    ),
    "HSDP in FSDP1": ("train(hybrid(net(rank)), batches(rank))", ("different-start", ALL, "along dp")),
}
CORRECT = {
    "seeded by dp": "train(both(net()), batches(dp))",
    "sampled by dp": "train(both(net()), loader(2, dp))",
    "reduced by hand along dp": "train(split(net()), batches(dp), mesh['dp'].get_group())",
    "stages sharded along dp": "staged(fully_shard(net(tp), mesh=mesh['dp']), batches(dp))",
    "stages reduced by hand": "staged(net(tp), batches(dp), dp_group)",
    "parts of a sequence": """plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1))}
train(fully_shard(split(net(first=nn.LayerNorm(8)), **plan), mesh=mesh["dp"]), batches(rank, 2, 4, 8))""",
    "row-parallel first": """model = parallelize_module(net()[:1], mesh["tp"], {"0": RowwiseParallel()})
train(fully_shard(model, mesh=mesh["dp"]), batches(rank, 4, 4))""",
    "hand-made": "train(by_hand(), batches(dp))",
    "hand-made, row-parallel first": "train(by_hand(nn.Linear(4, 8)), batches(rank, 4, 4))",
    "HSDP in FSDP2": "train(fully_shard(net(), mesh=mesh), batches(rank))",
    "HSDP in FSDP1": "train(hybrid(net()), batches(rank))",
}
