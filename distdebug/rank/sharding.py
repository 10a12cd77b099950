"""A rank's shards of FSDP parameters: shown on request, and looked for after a failure."""

import ast
import re
import traceback

import torch

from distdebug.probes.arguments import dtype_name
from distdebug.probes.frames import variables
from distdebug.probes.suite import Probes
from distdebug.rank import shipping
from distdebug.rank.mentions import Mentions
from distdebug.rank.protocol import LocalShard
from distdebug.recording import events as ev

_SYMPTOMS = re.compile(r"and DTensor|size|shape|2-D|matrix|dimension|storage|has no attribute|is a view")
_LARGEST_COPY = 1 << 20
_PREVIEW = 4


def local_shards(probes: Probes, pattern: str) -> list[LocalShard]:
    """Reads only what this rank holds, so it issues no collective."""
    found = []
    for unit, _, shard in probes.fsdp.shards():
        if pattern in shard.name:
            local = shard.local.detach()
            readable = not local.is_meta and local.untyped_storage().nbytes() > 0
            preview = local.flatten()[:_PREVIEW].tolist() if readable else []
            small = bool(pattern) and readable and local.numel() <= _LARGEST_COPY
            copy = shipping.wrap(local.clone()) if small else None
            shapes = shard.full_shape, tuple(local.shape)
            found.append(
                LocalShard(unit.model, shard.name, *shapes, dtype_name(local.dtype), shard.has_gradient, preview, copy)
            )
    return found


def find_sharded_use(error: BaseException, probes: Probes) -> ev.ShardedUse | None:
    """The parameter of a sharded unit that the failing statement reads."""
    if not _SYMPTOMS.search(str(error)):
        return None
    passed = list(traceback.walk_tb(error.__traceback__))
    frames = [frame for frame, _ in passed if probes.recorder.files.is_users(frame.f_code.co_filename)]
    names = {name: value for frame in frames for name, value in variables(frame).items()}
    for _, model in probes.devices.models(names):  # it may not have had a forward yet
        probes.fsdp.before_forward(model, probes.models.meet(model, frames))
    sharded = {shard.name: (unit, shard) for unit, unsharded, shard in probes.fsdp.shards() if not unsharded}
    users = [i for i, (frame, _) in enumerate(passed) if probes.recorder.files.is_users(frame.f_code.co_filename)]
    for frame, line in passed[users[-1] :] if users and sharded else ():
        mentions = Mentions(frame, line)
        for node in mentions.nodes:
            value = mentions.value(node)
            found = [name for name, (_, shard) in sharded.items() if value is not None and shard.parameter is value]
            if isinstance(node, ast.Attribute) and isinstance(owner := mentions.value(node.value), torch.nn.Module):
                path = probes.models.place_of(owner)[1]
                found.append(node.attr if path == ev.ROOT_UNIT else f"{path}.{node.attr}")
            for name in filter(sharded.__contains__, found):
                unit, shard = sharded[name]
                return ev.ShardedUse(name, unit.path, shard.full_shape, tuple(shard.local.shape))
    return None
