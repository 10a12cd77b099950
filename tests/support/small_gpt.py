"""A character-level GPT, trained as `small_gpt.py ddp|fsdp2|tp [WIDTH LAYERS CONTEXT]`."""

import math
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

STYLE = sys.argv[1]
WIDTH, LAYERS, CONTEXT = map(int, sys.argv[2:] or (384, 6, 64))
VOCABULARY, HEAD = 65, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        normed = self.before_attention(x)
        heads = [each(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=0.2, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.before_mlp(x)))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, text):
        return self.head(self.norm(self.blocks(self.tokens(text) + self.places(torch.arange(CONTEXT)))))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
corpus, model = torch.randint(VOCABULARY, (10_000,)), GPT()
if STYLE == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif STYLE == "fsdp2":
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
else:
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, foreach=False)
torch.manual_seed(1 + dist.get_rank() * (STYLE != "tp"))

for step in range(8):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min((step + 1) / 3, math.cos(step / 8))
    for _ in range(2):
        text = torch.stack([corpus[start : start + CONTEXT + 1] for start in torch.randint(9_000, (2,))])
        loss = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        (loss / 2).backward()
    if STYLE != "tp":  # torch cannot take one norm of DTensors and plain tensors
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
